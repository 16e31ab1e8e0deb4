"""The training loop, which is the same for both networks."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import torch
from rich.progress import Progress
from torch import nn
from torch.utils.data import DataLoader

from runtime.command import progress_bar
from runtime.errors import AccuracyError, InputError
from runtime.files import claim

from .. import checkpoint, pretrained
from ..base import Network
from ..lite.network import Lite
from ..metrics import Score
from ..network import MMN
from .data import load_data, validate
from .devices import Ranks, join_ranks, sync_batch_norm
from .lite import LiteBatch, LiteObjective, LiteTraining
from .optimisation import lr_factor, make_optimisers
from .paper import PaperBatch, PaperObjective, PaperTraining
from .recipe import Settings, Stage
from .state import Position, TrainingState, checksum_data, load_state, save_state
from .teacher import Teacher, cleaning_up_copies, load_teacher

SAVE_SECONDS = 60.0  # state.pt is written this often.
MIN_TRAINING_FRACTION = 0.25  # Training gets at least this fraction of --minutes, however long the preparation took.
GPU_LOADER_WORKERS = 8


@dataclass(frozen=True)
class Step:
    """What `train` reports after each step."""

    position: Position
    progress: float  # The progress of the whole run, from 0 to 1.
    loss: float
    lr: float
    score: Score | None  # The score on held-out data, which is computed only at the end of an epoch.


def train(
    settings: Settings,
    on_step: Callable[[Step], None] = lambda step: None,
    say: Callable[[str], None] = print,
    bar: Progress | None = None,
) -> Path:
    """Train a network, or resume the run in `settings.out`, and return the path of its `best.pth`.

    A folder that another run is using is refused, and so is a run whose options or data have changed since it began.
    Under `torchrun`, only rank 0 uses `on_step`, `say` and `bar`.

    Args:
        settings: The options of `mam-train`.
        on_step: Called after each optimiser step.
        say: Called with each message for the user, such as the summary of the data.
        bar: Shows the progress of the reading, labelling and caching before the first step. None shows nothing.
    """
    with join_ranks() as ranks, ExitStack() as stack:
        if ranks.is_main:
            stack.enter_context(claim(settings.out / "state.pt"))
        else:
            on_step, say, bar = (lambda step: None), (lambda message: None), None
        if settings.teacher:  # Every rank cleans up, because each machine may have a cache on its own disk.
            stack.enter_context(cleaning_up_copies(settings, say))
        run = _Run(settings, ranks, on_step, say, bar or progress_bar(quiet=True))
        while run.position.stage < len(run.training.stages):
            run.train_stage()
        run.report_scores()
        ranks.broadcast(None)  # No rank may delete the cache while the main rank is still validating.
    return settings.out / "best.pth"


def _initial_network(settings: Settings) -> Network:
    torch.manual_seed(settings.seed)
    if not settings.ckpt:
        if settings.new_network == Lite.name:
            return pretrained.new_lite(settings.backbone_file, settings.shallow_file)
        return pretrained.new_paper(settings.backbone or "resnet101", settings.backbone_file)
    network = pretrained.load_network(settings.ckpt, settings.backbone_file)
    if settings.network not in (None, network.name):
        raise InputError(f"{settings.ckpt} is the {network.name} network. Leave --network out.")
    if settings.backbone not in (None, network.backbone):
        raise InputError(f"{settings.ckpt} has {network.backbone}, not {settings.backbone}. Leave --backbone out.")
    settings.check_fits(network.name)
    return network


def _set_up_training(network: Network, settings: Settings, ranks: Ranks) -> PaperTraining | LiteTraining:
    """Freeze the layers that are not trained, choose the network's recipe, and add a motion head if it is needed."""
    for name, weight in network.named_parameters():
        is_backbone = network.layer_roles.matches(network.layer_roles.backbone, name)
        weight.requires_grad_(not (settings.freeze_backbone and is_backbone))
    assert isinstance(network, Lite | MMN)
    training = (
        LiteTraining(network, settings, ranks) if isinstance(network, Lite) else PaperTraining(network, settings, ranks)
    )
    if network.motion_head is None and any(stage.frames > 1 for stage in training.stages):
        network.add_motion_head()
    return training


class _Run:
    """One training run. Creating it prepares the data, the network and the optimisers, from `state.pt` if it exists."""

    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        on_step: Callable[[Step], None],
        say: Callable[[str], None],
        bar: Progress,
    ) -> None:
        self.settings, self.ranks, self.on_step, self.say = settings, ranks, on_step, say
        started = time.monotonic()
        state = ranks.broadcast(load_state(settings) if ranks.is_main else None)
        self.position = state.position if state else Position(first_minutes=settings.minutes)
        # --minutes limits the amount of data, so a resumed run selects its data with the value that it started with.
        original_settings = replace(settings, minutes=self.position.first_minutes)
        teacher_network = load_teacher(settings)
        teacher = Teacher(teacher_network, original_settings, ranks.device) if teacher_network else None
        self.data_checksum = checksum_data(settings, teacher, bar)
        if state and state.data_checksum not in (None, self.data_checksum):
            raise InputError(
                f"The {'footage or the teacher' if teacher else 'data'} has changed since the run in {settings.out} "
                "began. Choose another --out for a new run, or undo the change to resume."
            )
        if not teacher:  # The data is read before the network, so that bad data is refused before any download.
            self.data = load_data(settings, bar, round_down=self.position.rounds_holdout_down)

        network = checkpoint.from_state(state.model_state_dict, "state.pt") if state else _initial_network(settings)
        if (settings.ckpt and pretrained.is_shipped(settings.ckpt)) or (teacher and teacher.network.non_commercial):
            network.non_commercial = True
        self.training = training = _set_up_training(network, original_settings, ranks)
        if self.position.stage == len(training.stages):
            say(f"The run in {settings.out} had already finished, so nothing was trained. Choose another --out.")
            self.position.before = None  # Its scores are not reported again, where they could be taken for new ones.
            return
        if ranks.count > 1 and ranks.device.type == "cuda":
            sync_batch_norm(network)
        self.network = network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        with ranks.main_first():  # Ranks that share the main rank's disk then find the cache already filled.
            if teacher:
                until = "" if settings.cache else ", until the run finishes"
                say(f"Copies of frames of your footage are kept in {settings.cache_folder}{until}.")
                self.data = load_data(settings, bar, teacher.label_footage(training.cache_bytes_per_frame, bar))
            say(self.data.summary())
            training.fill_cache(self.data, bar)

        self.optimisers = make_optimisers(self.network, training.recipe, training.lr)
        self.scaler = torch.amp.GradScaler(enabled=ranks.device.type == "cuda")
        if state:
            for optimiser, saved in zip(self.optimisers, state.optimisers, strict=True):
                optimiser.load_state_dict(saved)
            if state.scaler:  # The scaler's state is empty if state.pt was saved on a CPU.
                self.scaler.load_state_dict(state.scaler)
            say(f"Resuming after step {self.position.total_steps}.")
            if state.data_checksum is None:
                say("An earlier release began this run and kept no checksum of its data, which must not have changed.")
        else:
            if settings.fine_tunes and self.data.held_out and ranks.is_main:
                last_stage = training.stages[-1]
                self.position.before = self.score(training.objective(last_stage), last_stage).figures()
                say(f"Before: {self.describe(self.position.before)}.")
            self.position.preparing = ranks.broadcast(time.monotonic() - started)
        self.save()

    def train_stage(self) -> None:
        settings, ranks, position, training = self.settings, self.ranks, self.position, self.training
        stage = training.stages[position.stage]
        objective = training.objective(stage).to(ranks.device).train()
        model: nn.Module = objective
        if ranks.count > 1:  # A decoder that stops at stride 8 leaves its last stage unused.
            model = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=stage.stride > 4)
        batches = training.batches(self.data, stage, (settings.seed, position.stage))
        steps = range(min(position.step, len(batches) - 1), len(batches))
        workers = GPU_LOADER_WORKERS if ranks.device.type == "cuda" else 0
        loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=workers, pin_memory=workers > 0)
        run_seconds = 60 * (settings.minutes or 0)
        stage_seconds = stage.time_fraction * max(run_seconds - position.preparing, MIN_TRAINING_FRACTION * run_seconds)
        earlier_progress = sum(earlier.time_fraction for earlier in training.stages[: position.stage])

        def stage_progress() -> float:
            """Return the stage's progress from 0 to 1, by steps or by the time budget, whichever is further along."""
            time_progress = position.seconds / stage_seconds if stage_seconds else 0
            return min(max(position.step / len(batches), time_progress), 1)

        def run_progress() -> float:
            return earlier_progress + stage.time_fraction * stage_progress()

        last_save = time.monotonic()
        started = last_save - position.seconds
        for batch in loader:
            epoch = position.step / batches.steps_per_epoch
            loss = self.update(model, batch, lr_factor(training.recipe, epoch, run_progress()))
            position.step += 1
            position.total_steps += 1
            position.total_frames += len(batch.frames) * ranks.count
            position.seconds = ranks.broadcast(time.monotonic() - started)  # All ranks must stop at the same step.
            finished = stage_progress() == 1
            ends_epoch = finished or position.step % batches.steps_per_epoch == 0
            score = self.save_if_best(objective, stage) if ends_epoch and ranks.is_main else None
            if not finished and time.monotonic() - last_save >= SAVE_SECONDS:
                self.save()
                last_save = time.monotonic()
            self.on_step(Step(position, run_progress(), loss, self.optimisers[0].param_groups[-1]["lr"], score))
            if finished:
                break
        self.position = msgspec.structs.replace(position, stage=position.stage + 1, step=0, seconds=0.0, best=-1.0)
        self.save()

    def update(self, model: nn.Module, batch: PaperBatch | LiteBatch, fraction_of_peak_lr: float) -> float:
        """Take one optimiser step, and return the loss."""
        loss = model(batch.to(self.ranks.device))
        if not loss.isfinite():
            raise AccuracyError(
                f"The loss is not finite at step {self.position.total_steps + 1}. Start again with a lower --lr."
            )
        self.scaler.scale(loss).backward()
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * fraction_of_peak_lr
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        return loss.item()

    def score(self, objective: PaperObjective | LiteObjective, stage: Stage) -> Score:
        objective.to(self.ranks.device).eval()
        score = validate(objective.predict_clip, self.data.held_out, self.settings.size_of(stage), self.ranks.device)
        objective.train()
        return score

    def save_if_best(self, objective: PaperObjective | LiteObjective, stage: Stage) -> Score | None:
        """Write `best.pth` if the held-out S-measure is the best of this stage, or always if nothing is held out."""
        score = self.score(objective, stage) if self.data.held_out else None
        # A stage with a larger stride trains only an approximation of the network, so it writes no checkpoint.
        if stage.stride == 1 and (score is None or score.s_measure >= self.position.best):
            if score:
                self.position.best, self.position.after = score.s_measure, score.figures()
            # Stills do not train the motion head, so after a stage on stills that head no longer fits the decoder.
            checkpoint.save(self.network, self.settings.out / "best.pth", motion=stage.frames > 1)
        return score

    def save(self) -> None:
        if self.ranks.is_main:
            optimisers = [optimiser.state_dict() for optimiser in self.optimisers]
            weights, scaler = checkpoint.state_of(self.network), self.scaler.state_dict()
            state = TrainingState(self.position, weights, optimisers, scaler, self.data_checksum)
            save_state(self.settings, state)

    def describe(self, scores: dict[str, float]) -> str:
        title = "agreement with the teacher on held-out footage" if self.settings.teacher else "held-out scores"
        return f"{title} S {scores['s_measure']:.4f}, MAE {scores['mae']:.4f}, max F {scores['max_f']:.4f}"

    def report_scores(self) -> None:
        """After a fine-tuning run, report the held-out scores of the initial weights and of `best.pth`."""
        before, after = self.position.before, self.position.after
        if before and after:
            self.say(f"Before: {self.describe(before)}.")
            self.say(f"After:  {self.describe(after)}.")
            if self.settings.ckpt and after["s_measure"] < before["s_measure"]:
                self.say("Training lowered the S-measure. Keep the earlier weights, or try more data or a lower --lr.")
