"""Loads the weights that ship with the package, and the public pretrained encoders that networks are built on.

There are two sets of shipped weights: "lite" for the lite network, and "starter" for the paper's network with a
ResNet-50. Each file omits its frozen encoder, which is downloaded on first use.
"""

import logging
import re
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torchvision

from runtime.errors import InputError, UsageError, first_line, require

from . import checkpoint
from .base import Network
from .lite.network import Lite
from .network import MMN
from .tensor_files import State

LITE, STARTER = Path("lite"), Path("starter")  # These values of --ckpt select the shipped weights.
LITE_FILE = Path(__file__).with_name("lite.safetensors")
STARTER_FILE = Path(__file__).with_name("starter.safetensors")

_HUB_FILE = "model.safetensors"


@dataclass(frozen=True)
class HubEncoder:
    """An encoder on the Hugging Face Hub, pinned by its revision and by a checksum of the tensors that we use."""

    repository: str
    revision: str
    digest: str
    unused_keys: str  # A regular expression that matches the start of each key that we drop.

    def load(self, file: Path | None = None, option: str = "--backbone-file") -> State:
        """Return the encoder's weights from `file`, or else from Hugging Face's cache, downloading them if needed.

        `option` is the command line option that messages name for `file`.
        """
        content = checkpoint.read_state(file or self._cached_or_downloaded(option))
        if state := self.matching_tensors(content):
            return state
        advice = f"Give {_HUB_FILE} of {self.repository} as {option}."
        if self is DINOV2 and option == "--backbone-file" and RESNET50.matching_tensors(content):
            advice = "It is the starter's ResNet-50, so add --ckpt starter."
        raise InputError(f"{file or 'The downloaded file'} is not the encoder that these weights need. {advice}")

    def matching_tensors(self, content: State) -> State | None:
        """Return the tensors of `content` that we use, or None if their checksum differs from this encoder's."""
        keys = [key for key in content if not re.match(self.unused_keys, key) and "num_batches_tracked" not in key]
        state = {key: content[key] for key in keys}
        return state if checkpoint.digest(state) == self.digest else None

    def _cached_or_downloaded(self, option: str) -> Path:
        hub = require("huggingface_hub")
        # Look in the cache first, because hf_hub_download can contact the Hub even when the file is cached.
        cached = hub.try_to_load_from_cache(self.repository, _HUB_FILE, revision=self.revision)
        if isinstance(cached, str):
            return Path(cached)
        url = f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{_HUB_FILE}"
        # Behind a firewall, a download can hang for minutes before it fails, so tell the user what is happening.
        if not require("huggingface_hub.constants").HF_HUB_OFFLINE:
            print(f"Downloading {url} (once). Without a network, give it as {option}.", file=sys.stderr, flush=True)
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            return Path(hub.hf_hub_download(self.repository, _HUB_FILE, revision=self.revision))
        except Exception as error:  # The exceptions of the possible HTTP clients share no base class.
            raise _download_error(self.repository, url, option, error) from error


def _download_error(what: str, url: str, option: str, error: Exception) -> InputError:
    cause = first_line(error).partition(". ")[0]
    return InputError(f"Cannot download {what} ({cause}). Fetch {url} elsewhere, and give it as {option}.")


RESNET50 = HubEncoder(
    "timm/resnet50.a1_in1k",
    "767268603ca0cb0bfe326fa87277f19c419566ef",
    "10c93fd0b76c5a40aadee74e0384f97e9cddbf3a6acb8d4567c8722e37ad7322",
    unused_keys=r"fc\.",
)
DINOV2 = HubEncoder(
    "timm/vit_small_patch14_dinov2.lvd142m",
    "4610ca143709d58a633b6397a74412c2c3842454",
    "66b642a49be62202958a1b4c0a8e062615db1da9096ed6bcc794c31cd2600add",
    unused_keys=r"norm\.",
)
MOBILENET = HubEncoder(
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "331fb803779522b685cf942e15f914fb6741c1eb",
    "ab73f09a3debad18c758402248424a56404e93dc1743753ac5463409ba0d7195",
    unused_keys=r"blocks\.[34]\.|conv_head\.|norm_head\.|classifier\.",
)

# For each set of shipped weights: its file, the frozen encoder that the file omits, and that encoder's key prefix.
_SHIPPED = {LITE: (LITE_FILE, DINOV2, "deep.vit."), STARTER: (STARTER_FILE, RESNET50, "encoder.")}


def is_shipped(ckpt: Path | None) -> bool:
    """Whether `ckpt` is None or the word `lite` or `starter`. An existing file of that name takes precedence."""
    return ckpt is None or (ckpt in _SHIPPED and not ckpt.is_file())


def load_network(ckpt: Path | None, backbone_file: Path | None = None, option: str = "--backbone-file") -> Network:
    """Load a checkpoint or the shipped weights.

    Args:
        ckpt: A checkpoint file, `LITE` or `STARTER`. None means `LITE`.
        backbone_file: A local copy of the frozen encoder of the shipped weights, which avoids its download.
        option: The command line option that error messages name for `backbone_file`.
    """
    if ckpt is not None and not is_shipped(ckpt):
        if backbone_file:
            raise UsageError(f"{ckpt} has its own backbone. Leave {option} out.")
        return checkpoint.load(ckpt)
    name = ckpt or LITE
    file, encoder, prefix = _SHIPPED[name]
    frozen = {prefix + key: value for key, value in encoder.load(backbone_file, option).items()}
    network = checkpoint.from_state(frozen | checkpoint.read_state(file), f"The {name} weights")
    network.non_commercial = True  # The shipped weights were trained on data that is not for commercial use.
    return network


def save_lite(network: Network) -> None:
    """Replace the lite weights in the installed package.

    Args:
        network: A trained lite network. It is stored in FP16, without its frozen DINOv2 encoder.
    """
    _save_shipped(network, LITE)


def save_starter(network: Network) -> None:
    """Replace the starter weights in the installed package.

    Args:
        network: The paper's network, trained on the frozen ResNet-50. It is stored in FP16, without the ResNet.
    """
    _save_shipped(network, STARTER)


def _save_shipped(network: Network, name: Path) -> None:
    file, encoder, prefix = _SHIPPED[name]
    frozen = {prefix + key: value for key, value in encoder.load().items()}
    state = checkpoint.state_of(network)
    if checkpoint.digest({key: state[key] for key in frozen if key in state}) != checkpoint.digest(frozen):
        raise InputError(f"The {name} weights need {encoder.repository}, unchanged. Train with it frozen.")
    trained = {
        key: value.half() if value.is_floating_point() else value
        for key, value in state.items()
        if key not in frozen and not key.endswith("num_batches_tracked")
    }
    checkpoint.from_state(frozen | trained, "The network in FP16")  # This raises an error if a weight overflowed.
    metadata = {"format_version": "1", "backbone": f"{encoder.repository}@{encoder.revision}"}
    require("safetensors.torch").save_file(trained, file, metadata)


def new_lite(deep_file: Path | None = None, shallow_file: Path | None = None) -> Lite:
    """Return a lite network with pretrained encoders and otherwise random weights.

    The files are local copies of the DINOv2 and MobileNet encoders. An encoder without a file is downloaded.
    """
    network = Lite()
    network.deep.vit.load_state_dict(DINOV2.load(deep_file))
    network.shallow.load_state_dict(MOBILENET.load(shallow_file, "--shallow-file"))
    return network


def new_paper(backbone: str, file: Path | None = None) -> MMN:
    """Return the paper's network with an ImageNet ResNet and otherwise random weights.

    `file` is a local copy of the ResNet's weights, which are otherwise downloaded.
    """
    network = MMN(backbone)
    state = checkpoint.read_state(file) if file else _download_resnet(backbone)
    try:
        network.encoder.resnet.load_state_dict({key: state[key] for key in state if not key.startswith("fc.")})
    except RuntimeError as error:
        raise InputError(f"{file} is not a {backbone} with torchvision's keys. Check --backbone.") from error
    return network


def _download_resnet(backbone: str) -> State:
    if backbone == "resnet50":
        return RESNET50.load()
    weights = torchvision.models.get_model_weights(backbone)["DEFAULT"]
    try:
        with redirect_stdout(sys.stderr):  # PyTorch would announce the download on standard output, among the results.
            return weights.get_state_dict(check_hash=True, weights_only=True)
    except Exception as error:  # The exceptions of the possible HTTP clients share no base class.
        raise _download_error(f"the ImageNet {backbone}", weights.url, "--backbone-file", error) from error
