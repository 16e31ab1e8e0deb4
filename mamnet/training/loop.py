"""The training loop."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from runtime.errors import AccuracyError, InputError

from .. import checkpoint, pretrained
from ..metrics import Score
from ..network import MMN, MotionHead
from .batches import Batch, Batches
from .corpus import load_corpus
from .objective import Objective
from .optimiser import make_optimisers, rate_factor
from .ranks import Ranks, join_ranks
from .recipe import RECIPES, Settings, Stage
from .state import Position, read_state, save_state
from .validation import validate

SAVE_SECONDS = 60.0


@dataclass(frozen=True)
class Step:
    """What `train` reports after each step. `score` is there at the end of an epoch, if data is held out."""

    position: Position
    progress: float
    loss: float
    lr: float
    score: Score | None


def train(
    settings: Settings, on_step: Callable[[Step], None] = lambda step: None, say: Callable[[str], None] = print
) -> Path:
    """Train, or resume the run in `settings.out`, and return the path of `best.pth`. Only the leading rank reports."""
    with join_ranks() as ranks:
        run = _Run(settings, ranks, on_step, say) if ranks.leads else _Run(settings, ranks, _ignore, _ignore)
        while run.position.stage < len(run.stages):
            run.train_stage()
    return settings.out / "best.pth"


def _ignore(_: object) -> None:
    pass


def _initial_network(settings: Settings) -> MMN:
    torch.manual_seed(settings.seed)
    if settings.ckpt is None:
        network = MMN(settings.backbone or "resnet101")
        pretrained.load_imagenet(network, settings.backbone_file)
    else:
        network = pretrained.load_network(settings.ckpt, settings.backbone_file)
        if settings.backbone not in (None, network.backbone):
            raise InputError(f"{settings.ckpt} has {network.backbone}, not {settings.backbone}. Leave --backbone out.")
    if network.motion_head is None and any(stage.frames > 1 for stage in settings.stages()):
        network.motion_head = MotionHead()
    return network


class _Run:
    def __init__(
        self, settings: Settings, ranks: Ranks, on_step: Callable[[Step], None], say: Callable[[str], None]
    ) -> None:
        self.settings, self.ranks, self.on_step, self.say = settings, ranks, on_step, say
        self.recipe, self.stages = RECIPES[settings.recipe], settings.stages()
        state = ranks.agree(read_state(settings) if ranks.leads else None)
        self.corpus = load_corpus(settings)
        say(self.corpus.summary())

        network = checkpoint.from_state(state["model_state_dict"], "state.pt") if state else _initial_network(settings)
        network.encoder.resnet.requires_grad_(not settings.freeze_backbone)
        if ranks.count > 1 and ranks.device.type == "cuda":
            network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
        self.network = network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimisers = make_optimisers(self.network, self.recipe, settings.lr or self.recipe.lr)
        self.scaler = torch.amp.GradScaler(enabled=ranks.device.type == "cuda")
        self.position = Position(**state["position"]) if state else Position()
        if state:
            for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
            if state["scaler"]:
                self.scaler.load_state_dict(state["scaler"])
            say(f"Resuming after step {self.position.total_steps}.")
        self.save()

    def train_stage(self) -> None:
        settings, ranks, position = self.settings, self.ranks, self.position
        stage = self.stages[position.stage]
        size, on_gpu = settings.size_of(stage), ranks.device.type == "cuda"
        seed = (settings.seed, position.stage)
        batches = Batches(self.corpus, stage, size, self.recipe.quick, seed, ranks.rank, ranks.count)
        if self.network.motion_head:
            self.network.motion_head.requires_grad_(stage.frames > 1)
        objective = Objective(self.network, size, stage.stride, settings.freeze_backbone).to(ranks.device).train()
        model: nn.Module = objective
        if ranks.count > 1:
            model = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=stage.stride > 4)
        steps = range(position.step, len(batches))
        loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=8 * on_gpu, pin_memory=on_gpu)

        def progress() -> float:
            """Through the stage, by steps or by its share of the time, whichever is further."""
            by_time = position.seconds / (60 * settings.minutes * stage.share) if settings.minutes else 0
            return min(max(position.step / len(batches), by_time), 1)

        earlier = sum(stage.share for stage in self.stages[: position.stage])
        started, saved = time.monotonic() - position.seconds, time.monotonic()
        for batch in loader:
            epoch = position.step / batches.steps_per_epoch
            loss = self.update(model, batch, rate_factor(self.recipe, epoch, earlier + stage.share * progress()))
            position.step += 1
            position.total_steps += 1
            position.total_frames += len(batch.frames) * ranks.count
            position.seconds = ranks.agree(time.monotonic() - started)
            score = None
            if ranks.leads and (progress() == 1 or position.step % batches.steps_per_epoch == 0):
                score = self.keep_if_best(objective, stage)
            if progress() < 1 and time.monotonic() - saved >= SAVE_SECONDS:
                self.save()
                saved = time.monotonic()
            lr = self.optimisers[0].param_groups[-1]["lr"]
            self.on_step(Step(position, earlier + stage.share * progress(), loss, lr, score))
            if progress() == 1:
                break
        self.position = Position(
            position.stage + 1, total_steps=position.total_steps, total_frames=position.total_frames
        )
        self.save()

    def update(self, model: nn.Module, batch: Batch, rate: float) -> float:
        loss = model(batch.to(self.ranks.device))
        if not loss.isfinite():
            raise AccuracyError(
                f"The loss is not finite at step {self.position.total_steps + 1}. Start again with a lower --lr."
            )
        self.scaler.scale(loss).backward()
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * rate
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        return loss.item()

    def keep_if_best(self, objective: Objective, stage: Stage) -> Score | None:
        """Write `best.pth` at the stage's best held-out S-measure, or always if nothing is held out."""
        score = validate(objective, self.corpus.held_out, self.ranks.device) if self.corpus.held_out else None
        if stage.stride == 1 and (score is None or score.s_measure >= self.position.best):
            self.position.best = score.s_measure if score else -1
            # Stills do not train the motion head, so after them it no longer fits the decoder.
            checkpoint.save(self.network, self.settings.out / "best.pth", motion=stage.frames > 1)
        return score

    def save(self) -> None:
        if self.ranks.leads:
            content = {
                "model_state_dict": checkpoint.state_of(self.network),
                "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
                "scaler": self.scaler.state_dict(),
                "position": asdict(self.position),
            }
            save_state(self.settings, content)
