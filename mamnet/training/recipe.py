"""What a training run does: its settings, and the stages of each recipe."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from runtime.errors import UsageError
from runtime.spec import check_size

Backbone = Literal["resnet18", "resnet34", "resnet50", "resnet101"]


@dataclass(frozen=True)
class Stage:
    """One step takes `batch` windows of `frames` frames, and `replay` still images beside them."""

    frames: int
    batch: int
    epochs: float
    share: float  # Its part of the time that --minutes gives.
    replay: int = 0
    scale: float = 1.0  # It trains at this fraction of --size.
    stride: int = 1  # At 4 or 8 the decoder stops at that stride, under a cheap stand-in for the heads.


@dataclass(frozen=True)
class Recipe:
    stages: tuple[Stage, ...]
    lr: float
    quick: bool = False  # Muon, one linear decay over all stages, and zoom, rotation and colour changes.
    backbone_rate: float = 0.1  # The backbone learns at this fraction of `lr`.


RECIPES = {
    "paper": Recipe(
        (Stage(frames=1, batch=18, epochs=16, share=0.5), Stage(frames=4, batch=4, epochs=12, share=0.5)), 1e-4
    ),
    # For a frozen backbone and little compute. What is salient is learnt cheaply at low resolution, edges last.
    # Three frames are enough to show both edges of a clip and its middle.
    "quick": Recipe(
        (
            Stage(frames=1, batch=16, epochs=3, share=0.30, scale=2 / 3, stride=8),
            Stage(frames=3, batch=2, epochs=3, share=0.33, replay=10, scale=8 / 9, stride=8),
            Stage(frames=3, batch=2, epochs=1.5, share=0.29, replay=6, stride=4),
            Stage(frames=3, batch=2, epochs=0.5, share=0.08, replay=6),
        ),
        2e-3,
        quick=True,
        backbone_rate=0.01,
    ),
}

# Its batch counts key frames, and its epochs are passes over the cached views.
LITE_RECIPE = Recipe((Stage(frames=2, batch=12, epochs=6, share=1),), 2e-3, quick=True, backbone_rate=0.1)


@dataclass(frozen=True)
class Settings:
    """The options of `mam-train`. None means the recipe's own value."""

    out: Path
    images: tuple[Path, ...] = ()
    videos: tuple[Path, ...] = ()
    recipe: str = "paper"
    backbone: str | None = None
    backbone_file: Path | None = None
    ckpt: Path | None = None
    freeze_backbone: bool = False
    stage: int | None = None
    size: int = 288
    epochs: float | None = None
    batch: int | None = None
    lr: float | None = None
    minutes: float | None = None
    holdout: float = 0.1
    seed: int = 0
    network: str | None = None
    teacher: Path | None = None
    teacher_backbone_file: Path | None = None
    shallow_file: Path | None = None
    cache: Path | None = None

    def __post_init__(self) -> None:
        check_size(self.size, smallest=64)
        if not self.images and not self.videos:
            raise UsageError("There is nothing to train on. Give --images, --videos or both.")
        if self.recipe not in RECIPES:
            raise UsageError(f"There is no recipe {self.recipe!r}. Choose {' or '.join(RECIPES)}.")
        if self.backbone not in (None, *get_args(Backbone)):
            raise UsageError(f"There is no backbone {self.backbone!r}. Choose from {', '.join(get_args(Backbone))}.")
        if self.stage not in (None, 1, 2):
            raise UsageError(f"There is no stage {self.stage}. Give 1 for stills or 2 for clips.")
        if not 0 <= self.seed < 2**64:
            raise UsageError(f"--seed is {self.seed}. Give a number from 0 to below 2^64.")
        if self.stage == 2 and not self.videos:
            raise UsageError("Stage 2 trains on clips. Give --videos.")
        if not 0 <= self.holdout < 1:
            raise UsageError(f"--holdout is {self.holdout}. Give a share from 0 to below 1.")
        for name in ("epochs", "batch", "lr", "minutes"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise UsageError(f"--{name} is {value}. Give a finite number above zero.")
        if self.network not in (None, "paper", "lite"):
            raise UsageError(f"There is no network {self.network!r}. Choose paper or lite.")
        if self.teacher and not self.videos:
            raise UsageError("A --teacher labels footage. Give that as --videos.")
        if self.teacher_backbone_file and not self.teacher:
            raise UsageError("--teacher-backbone-file is for a --teacher. Leave it out.")
        if self.shallow_file and (self.ckpt or self.new_network != "lite"):
            raise UsageError("--shallow-file is for a new lite network. Leave it out.")
        if not self.ckpt:
            self.check_fits(self.new_network)

    def check_fits(self, network: str) -> None:
        """Refuse the options that the network of this name has no use for."""
        given = {"--backbone": self.backbone, "--stage": self.stage, "--recipe": self.recipe != "paper"}
        if network == "lite" and (unfit := [option for option, value in given.items() if value]):
            raise UsageError(f"{unfit[0]} is for the paper's network. Leave it out for lite.")

    @property
    def new_network(self) -> str:
        """The network to make if there is no `ckpt`."""
        return self.network or ("lite" if self.teacher else "paper")

    @property
    def fine_tunes(self) -> bool:
        """Whether there are earlier weights, of the network or of its teacher, to set the result against."""
        return bool(self.ckpt or self.teacher)

    @property
    def cache_folder(self) -> Path:
        return self.cache or self.out / "cache"

    def stages(self) -> list[Stage]:
        """The stages of the paper's network, as these settings change them."""
        stages = list(RECIPES[self.recipe].stages)
        if self.stage == 2:
            stages = [stage for stage in stages if stage.frames > 1]
        elif self.stage == 1 or not self.videos:
            # A quick recipe's later stages also train the finest layers, so they stay, on stills.
            stages = [
                replace(stage, frames=1, batch=stage.batch * stage.frames + stage.replay, replay=0)
                for stage in stages
                if stage.frames == 1 or stage.replay
            ]
        return self.override(stages)

    def override(self, stages: list[Stage]) -> list[Stage]:
        """`stages` with these settings' epochs and batch, and with shares of the time that add up to one."""
        total = sum(stage.share for stage in stages)
        return [
            replace(
                stage, epochs=self.epochs or stage.epochs, batch=self.batch or stage.batch, share=stage.share / total
            )
            for stage in stages
        ]

    def size_of(self, stage: Stage) -> int:
        return max(64, 32 * round(self.size * stage.scale / 32))
