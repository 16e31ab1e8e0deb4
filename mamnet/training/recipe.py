"""What a training run does: its settings, and the stages of each recipe."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, get_args

from runtime.command import SEVERAL_VALUES
from runtime.errors import UsageError
from runtime.spec import check_size

Backbone = Literal["resnet18", "resnet34", "resnet50", "resnet101"]

SMALLEST_SIZE = 64


@dataclass(frozen=True)
class Stage:
    """A part of a recipe. Each of its steps takes `batch` clips of `frames` frames, and `replay` still images."""

    frames: int
    batch: int
    epochs: float
    time_fraction: float  # The fraction of --minutes that this stage gets.
    replay: int = 0
    scale: float = 1.0  # The stage trains at this fraction of --size.
    stride: int = 1  # With 4 or 8, the decoder stops at that stride, and the heads are approximated.


@dataclass(frozen=True)
class Recipe:
    stages: tuple[Stage, ...]
    lr: float
    # A quick recipe uses the Muon optimiser, one linear decay over all stages, and stronger augmentation.
    quick: bool = False
    backbone_rate: float = 0.1  # The backbone learns at this fraction of `lr`.


RECIPES = {
    "paper": Recipe(
        (
            Stage(frames=1, batch=18, epochs=16, time_fraction=0.5),
            Stage(frames=4, batch=4, epochs=12, time_fraction=0.5),
        ),
        1e-4,
    ),
    # This recipe suits a frozen backbone and little compute. The network first learns what is salient, which is cheap
    # at a low resolution, and then the edges. Three frames suffice to train a clip's first, middle and last position.
    "quick": Recipe(
        (
            Stage(frames=1, batch=16, epochs=3, time_fraction=0.30, scale=2 / 3, stride=8),
            Stage(frames=3, batch=2, epochs=3, time_fraction=0.33, replay=10, scale=8 / 9, stride=8),
            Stage(frames=3, batch=2, epochs=1.5, time_fraction=0.29, replay=6, stride=4),
            Stage(frames=3, batch=2, epochs=0.5, time_fraction=0.08, replay=6),
        ),
        2e-3,
        quick=True,
        backbone_rate=0.01,
    ),
}

# Lite trains on fixed crops of the labelled frames. `batch` counts those crops, and an epoch is one pass over them.
LITE_RECIPE = Recipe((Stage(frames=2, batch=12, epochs=6, time_fraction=1),), 2e-3, quick=True, backbone_rate=0.1)


@dataclass(frozen=True)
class Settings:
    """The options of `mam-train` and `train`.

    Args:
        out: The folder for best.pth, the state to resume from, and TensorBoard's log.
        images: Data sets of labelled still images.
        videos: Data sets of labelled videos. With --teacher, any footage.
        recipe: The training recipe of the paper's network. `quick` suits a frozen backbone on a CPU.
        backbone: The ResNet of a new paper's network. By default resnet101.
        backbone_file: A local copy of the ResNet, or of lite's DINOv2, in place of the download.
        ckpt: Fine-tune this checkpoint, or the shipped weights `lite` or `starter`.
        freeze_backbone: Do not train the encoders.
        stage: Run only stage 1 (still images) or stage 2 (clips).
        size: The network's input size in pixels, a multiple of 32.
        epochs: The epochs of each stage. By default 16 and then 12, or 6 for lite.
        batch: Images or clips in a batch, on each GPU. By default 18 and then 4, or 12 for lite.
        lr: The learning rate outside the encoders. By default the recipe's.
        minutes: Fit the whole run into this many minutes.
        holdout: The fraction of the videos that is held out for validation, which chooses best.pth.
        seed: The random seed.
        network: The network to train. By default the one in --ckpt, or else lite with --teacher, or else paper.
        teacher: A checkpoint, `lite` or `starter`, that labels --videos.
        teacher_backbone_file: A local copy of a shipped teacher's encoder, in place of the download.
        shallow_file: A local copy of a new lite network's MobileNet, in place of the download.
        cache: Keep cached features, and a teacher's copies of the footage, in this folder. By default they go to
            `cache` inside --out, and a run with --teacher deletes them when it finishes.
    """

    out: Path
    images: Annotated[tuple[Path, ...], SEVERAL_VALUES] = ()
    videos: Annotated[tuple[Path, ...], SEVERAL_VALUES] = ()
    recipe: Literal["paper", "quick"] = "paper"
    backbone: Backbone | None = None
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
    network: Literal["paper", "lite"] | None = None
    teacher: Path | None = None
    teacher_backbone_file: Path | None = None
    shallow_file: Path | None = None
    cache: Path | None = None

    def __post_init__(self) -> None:
        check_size(self.size, smallest=SMALLEST_SIZE)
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
            raise UsageError(f"--holdout is {self.holdout}. Give a fraction from 0 to below 1.")
        for name in ("epochs", "batch", "lr", "minutes"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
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
        """Refuse the options that do not apply to the network of this name."""
        paper_options = {"--backbone": self.backbone, "--stage": self.stage, "--recipe": self.recipe != "paper"}
        for option, is_given in paper_options.items():
            if is_given and network == "lite":
                raise UsageError(f"{option} is for the paper's network. Leave it out for lite.")

    @property
    def new_network(self) -> str:
        """The name of the network to create if there is no `ckpt`."""
        return self.network or ("lite" if self.teacher else "paper")

    @property
    def fine_tunes(self) -> bool:
        """Whether the run starts from a checkpoint or a teacher, so that its scores before and after are compared."""
        return bool(self.ckpt or self.teacher)

    @property
    def cache_folder(self) -> Path:
        return self.cache or self.out / "cache"

    def stages(self) -> list[Stage]:
        """Return the stages of the paper's network, as these settings change them."""
        stages = list(RECIPES[self.recipe].stages)
        if self.stage == 2:
            stages = [stage for stage in stages if stage.frames > 1]
        elif self.stage == 1 or not self.videos:
            # Only the quick recipe's later stages train the finest layers, so keep them and give them still images.
            stages = [
                replace(stage, frames=1, batch=stage.batch * stage.frames + stage.replay, replay=0)
                for stage in stages
                if stage.frames == 1 or stage.replay
            ]
        return self.override(stages)

    def override(self, stages: list[Stage]) -> list[Stage]:
        """Apply --epochs and --batch to `stages`, and scale their fractions of the time to add up to one."""
        total = sum(stage.time_fraction for stage in stages)
        return [
            replace(
                stage,
                epochs=self.epochs or stage.epochs,
                batch=self.batch or stage.batch,
                time_fraction=stage.time_fraction / total,
            )
            for stage in stages
        ]

    def size_of(self, stage: Stage) -> int:
        """Return the input size at which this stage trains, rounded to a multiple of 32."""
        return max(SMALLEST_SIZE, 32 * round(self.size * stage.scale / 32))
