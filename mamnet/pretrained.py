"""The weights that ship with the package, and the public encoders that they and new networks start from."""

from pathlib import Path

import torchvision

from runtime.errors import InputError, UsageError, require

from . import checkpoint
from .base import Network
from .checkpoint import State
from .hub import DINOV2, MOBILENET, RESNET50, cannot_download
from .lite.network import Lite
from .network import MMN

LITE, STARTER = Path("lite"), Path("starter")
LITE_FILE, STARTER_FILE = (Path(__file__).with_name(f"{name}.safetensors") for name in (LITE, STARTER))

# For each name: the frozen encoder that it sits on, and where the keys of that encoder start.
_FROZEN = {LITE: (DINOV2, "deep.vit."), STARTER: (RESNET50, "encoder.")}
_FILES = {LITE: LITE_FILE, STARTER: STARTER_FILE}


def is_shipped(ckpt: Path | None) -> bool:
    """Whether `ckpt` is None or the word `lite` or `starter`. A file of that name comes first."""
    return ckpt is None or (ckpt in _FROZEN and not ckpt.is_file())


def load_network(ckpt: Path | None, backbone_file: Path | None = None, option: str = "--backbone-file") -> Network:
    """The checkpoint's network, or shipped weights. `backbone_file`, given as `option`, stands in for a download."""
    if ckpt is not None and not is_shipped(ckpt):
        if backbone_file:
            raise UsageError(f"{ckpt} has its own backbone. Leave {option} out.")
        return checkpoint.load(ckpt)
    name = ckpt or LITE
    network = checkpoint.from_state(
        _frozen_state(name, backbone_file, option) | checkpoint.read_state(_FILES[name]), f"The {name} weights"
    )
    network.non_commercial = True  # Their training data is not for commercial use.
    return network


def _frozen_state(name: Path, file: Path | None = None, option: str = "--backbone-file") -> State:
    encoder, prefix = _FROZEN[name]
    return {prefix + key: value for key, value in encoder.load(file, option).items()}


def save_lite(network: Network) -> None:
    _save_shipped(network, LITE)


def save_starter(network: Network) -> None:
    _save_shipped(network, STARTER)


def _save_shipped(network: Network, name: Path) -> None:
    """Store all but the frozen encoder in the package, in FP16."""
    state, frozen, encoder = checkpoint.state_of(network), _frozen_state(name), _FROZEN[name][0]
    if checkpoint.digest({key: state[key] for key in frozen if key in state}) != checkpoint.digest(frozen):
        raise InputError(f"The {name} weights need {encoder.repository}, unchanged. Train with it frozen.")
    ours = {
        key: value.half() if value.is_floating_point() else value
        for key, value in state.items()
        if key not in frozen and not key.endswith("num_batches_tracked")
    }
    checkpoint.from_state(frozen | ours, "The network in FP16")  # This refuses weights that overflowed.
    notes = {"format_version": "1", "backbone": f"{encoder.repository}@{encoder.revision}"}
    require("safetensors.torch").save_file(ours, _FILES[name], notes)


def bare_lite(deep_file: Path | None = None, shallow_file: Path | None = None) -> Lite:
    """Public encoders, and the rest untrained."""
    network = Lite()
    network.deep.vit.load_state_dict(DINOV2.load(deep_file))
    network.shallow.load_state_dict(MOBILENET.load(shallow_file, "--shallow-file"))
    return network


def bare_paper(backbone: str, file: Path | None = None) -> MMN:
    """An ImageNet ResNet, from `file` or else downloaded, and the rest untrained."""
    network = MMN(backbone)
    state = checkpoint.read_state(file) if file else _download_resnet(backbone)
    try:
        network.encoder.resnet.load_state_dict({k: v for k, v in state.items() if not k.startswith("fc.")})
    except RuntimeError as error:
        raise InputError(f"{file} is not a {backbone} with torchvision's keys. Check --backbone.") from error
    return network


def _download_resnet(backbone: str) -> State:
    if backbone == "resnet50":
        return RESNET50.load()
    weights = torchvision.models.get_model_weights(backbone)["DEFAULT"]
    try:
        return weights.get_state_dict(check_hash=True, weights_only=True)
    except Exception as error:  # Each HTTP client has its own family of errors.
        raise cannot_download(f"the ImageNet {backbone}", weights.url, "--backbone-file", error) from error
