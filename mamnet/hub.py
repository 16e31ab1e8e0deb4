"""Public encoders on Hugging Face, each pinned by its revision and by a digest of the tensors that we use."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import InputError, first_line, require

from . import checkpoint
from .checkpoint import State

_FILE = "model.safetensors"


@dataclass(frozen=True)
class Pinned:
    repository: str
    revision: str
    digest: str
    unused: str  # A pattern for the start of the keys that we leave out.

    def load(self, file: Path | None = None, option: str = "--backbone-file") -> State:
        """From `file`, which the user gave as `option`, or else downloaded once into Hugging Face's cache."""
        whole = checkpoint.read_state(file or self._download(option))
        if (state := self.find_in(whole)) is not None:
            return state
        advice = f"Give {_FILE} of {self.repository} as {option}."
        if self is DINOV2 and option == "--backbone-file" and RESNET50.find_in(whole):
            advice = "It is the starter's ResNet-50, so add --ckpt starter."
        raise InputError(f"{file or 'The downloaded file'} is not the encoder that these weights need. {advice}")

    def find_in(self, whole: State) -> State | None:
        """The tensors that we use, or None if they are not those of this encoder."""
        state = {k: v for k, v in whole.items() if not re.match(self.unused, k) and "num_batches_tracked" not in k}
        return state if checkpoint.digest(state) == self.digest else None

    def _download(self, option: str) -> Path:
        huggingface_hub = require("huggingface_hub")
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        try:
            return Path(huggingface_hub.hf_hub_download(self.repository, _FILE, revision=self.revision))
        except Exception as error:  # Each HTTP client has its own family of errors.
            url = f"https://huggingface.co/{self.repository}/resolve/{self.revision}/{_FILE}"
            raise cannot_download(self.repository, url, option, error) from error


def cannot_download(what: str, url: str, option: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot download {what} ({first_line(error).partition('. ')[0]}). "
        f"Fetch {url} elsewhere, and give it as {option}."
    )


RESNET50 = Pinned(
    "timm/resnet50.a1_in1k",
    "767268603ca0cb0bfe326fa87277f19c419566ef",
    "10c93fd0b76c5a40aadee74e0384f97e9cddbf3a6acb8d4567c8722e37ad7322",
    unused=r"fc\.",
)
DINOV2 = Pinned(
    "timm/vit_small_patch14_dinov2.lvd142m",
    "4610ca143709d58a633b6397a74412c2c3842454",
    "66b642a49be62202958a1b4c0a8e062615db1da9096ed6bcc794c31cd2600add",
    unused=r"norm\.",
)
MOBILENET = Pinned(
    "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "331fb803779522b685cf942e15f914fb6741c1eb",
    "ab73f09a3debad18c758402248424a56404e93dc1743753ac5463409ba0d7195",
    unused=r"blocks\.[34]\.|conv_head\.|norm_head\.|classifier\.",
)
