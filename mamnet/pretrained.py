"""Public ImageNet backbones, and the starter weights that sit on one of them."""

import logging
from pathlib import Path

import torchvision

from runtime.errors import InputError, first_line, require

from . import checkpoint
from .checkpoint import State
from .network import MMN

STARTER = Path("starter")
STARTER_FILE = Path(__file__).with_name("starter.safetensors")

_REPOSITORY, _REVISION, _FILE = "timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef", "model.safetensors"
_DIGEST = "10c93fd0b76c5a40aadee74e0384f97e9cddbf3a6acb8d4567c8722e37ad7322"


def load_network(ckpt: Path | None, backbone_file: Path | None = None) -> MMN:
    """The checkpoint's network. None, or the word `starter`, means the starter weights."""
    if ckpt is not None and (ckpt != STARTER or ckpt.is_file()):
        if backbone_file:
            raise InputError(f"{ckpt} has its own backbone. Leave --backbone-file out.")
        return checkpoint.load(ckpt)
    backbone = _imagenet_state("resnet50", backbone_file)
    if checkpoint.digest(backbone) != _DIGEST:
        raise InputError(
            f"{backbone_file or 'The downloaded file'} is not the ResNet-50 that the starter weights were trained on. "
            f"Give {_FILE} of {_REPOSITORY} as --backbone-file."
        )
    return checkpoint.from_state(backbone | checkpoint.read_state(STARTER_FILE), "The starter")


def save_starter(network: MMN, path: Path = STARTER_FILE) -> None:
    """Store all but the frozen backbone, in FP16."""
    state, backbone = checkpoint.state_of(network), _imagenet_state("resnet50", None)
    if network.backbone != "resnet50" or checkpoint.digest({key: state[key] for key in backbone}) != _DIGEST:
        raise InputError("The starter's backbone must be unchanged. Train with --backbone resnet50 --freeze-backbone.")
    ours = {key: value.half() for key, value in state.items() if key not in backbone and value.is_floating_point()}
    checkpoint.from_state(backbone | ours, "The network in FP16")
    require("safetensors.torch").save_file(
        ours, path, {"format_version": "1", "backbone": f"{_REPOSITORY}@{_REVISION}"}
    )


def load_imagenet(network: MMN, file: Path | None) -> None:
    """Give the network's ResNet its ImageNet weights, from `file` or else downloaded."""
    state = {key.removeprefix("encoder."): value for key, value in _imagenet_state(network.backbone, file).items()}
    try:
        network.encoder.resnet.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"{file} is not a {network.backbone} with torchvision's keys. Check --backbone.") from error


def _imagenet_state(backbone: str, file: Path | None) -> State:
    """Under the authors' keys, without the classifier and BatchNorm's step counters."""
    state = checkpoint.read_state(file) if file else _download(backbone)
    unused = [key for key in state if key.startswith("fc.") or key.endswith("num_batches_tracked")]
    return {f"encoder.{key}": value for key, value in state.items() if key not in unused}


def _download(backbone: str) -> State:
    weights = torchvision.models.get_model_weights(backbone)["DEFAULT"]
    url = f"https://huggingface.co/{_REPOSITORY}/resolve/{_REVISION}/{_FILE}" if backbone == "resnet50" else weights.url
    huggingface_hub = require("huggingface_hub")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        if backbone != "resnet50":
            return weights.get_state_dict(check_hash=True, weights_only=True)
        return checkpoint.read_state(Path(huggingface_hub.hf_hub_download(_REPOSITORY, _FILE, revision=_REVISION)))
    except Exception as error:  # Each HTTP client has its own family of errors.
        raise InputError(
            f"Cannot download the ImageNet {backbone} ({first_line(error).partition('. ')[0]}). "
            f"Fetch {url} elsewhere, and give it as --backbone-file."
        ) from error
