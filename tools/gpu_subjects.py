"""The networks that the GPU suite exports and times. Their weights are seeded, so nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Subject:
    """`variants` are export options, by name, that are timed beside the plain FP16 engine on the torch back end."""

    write_checkpoint: Callable[[Path], None]
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)


def _seeded_resnet101(path: Path) -> None:
    import torch  # The suite reads this module before it has installed anything.

    from tests.golden import seeded

    torch.save({key: torch.from_numpy(value) for key, value in seeded.weights(1).items()}, path)


def _seeded_lite(path: Path) -> None:
    import torch

    from tests.seeded_lite import seeded_lite_state

    torch.save(seeded_lite_state(), path)


SUBJECTS = {
    "paper": Subject(_seeded_resnet101, {"shared": {"share_deep": 4}}),
    "lite": Subject(_seeded_lite),
}
