"""The training loop."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from rich.progress import Progress
from torch import nn
from torch.utils.data import DataLoader

from runtime.command import progress_bar
from runtime.errors import AccuracyError

from .. import checkpoint
from ..metrics import Score
from .corpus import load_corpus
from .lite.batches import LiteBatch
from .lite.objective import LiteObjective
from .optimiser import make_optimisers, rate_factor
from .paper.batches import PaperBatch
from .paper.objective import PaperObjective
from .ranks import Ranks, join_ranks, share_batch_norm
from .recipe import Settings, Stage
from .start import course_for, inherits_terms, initial_network, load_teacher
from .state import Position, read_run, save_run
from .teacher import Teacher
from .validation import validate

SAVE_SECONDS = 60.0
LEAST_TRAINING_SHARE = 0.25  # Training gets at least this part of --minutes, however long the preparation took.


@dataclass(frozen=True)
class Step:
    """What `train` reports after each step. `score` is there at the end of an epoch, if data is held out."""

    position: Position
    progress: float
    loss: float
    lr: float
    score: Score | None


def train(
    settings: Settings,
    on_step: Callable[[Step], None] = lambda step: None,
    say: Callable[[str], None] = print,
    bar: Progress | None = None,
) -> Path:
    """Train, or resume the run in `settings.out`, and return the path of `best.pth`. Only the leading rank reports.

    `bar` shows the reading, labelling and caching that come before the first step.
    """
    with join_ranks() as ranks:
        if not ranks.leads:
            on_step, say, bar = _ignore, _ignore, None
        run = _Run(settings, ranks, on_step, say, bar or progress_bar(quiet=True))
        while run.position.stage < len(run.stages):
            run.train_stage()
        run.compare_scores()
    return settings.out / "best.pth"


def _ignore(_: object) -> None:
    pass


class _Run:
    """Making one prepares the data, the network and the optimisers, from `state.pt` if there is one."""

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
        state = ranks.agree(read_run(settings) if ranks.leads else None)
        fresh = Position(first_minutes=settings.minutes, rounds_holdout_down=not settings.fine_tunes)
        self.position = position = Position(**state["position"]) if state else fresh
        first = replace(settings, minutes=position.first_minutes)  # A resumed run keeps the data that it began with.
        teacher = load_teacher(settings)
        # Bad data is refused before anything is downloaded.
        corpus = None if teacher else load_corpus(settings, bar, round_down=position.rounds_holdout_down)
        weights = state and state["model_state_dict"]
        network = checkpoint.from_state(weights, "state.pt") if weights else initial_network(settings)
        network.non_commercial |= inherits_terms(settings, teacher)
        self.course = course = course_for(network, first, ranks)
        self.recipe, self.stages = course.recipe, course.stages
        if ranks.count > 1 and ranks.device.type == "cuda":
            share_batch_norm(network)
        self.network = network.to(ranks.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        with ranks.leader_first():  # Ranks that share its disk then find the cache filled.
            if teacher:
                taught = Teacher(teacher, first, ranks.device).label_footage(course.cache_bytes_per_frame, bar)
                corpus = load_corpus(settings, bar, taught)
            assert corpus
            self.corpus = corpus
            say(self.corpus.summary())
            course.prepare(self.corpus, bar)

        self.optimisers = make_optimisers(self.network, self.recipe, course.lr)
        self.scaler = torch.amp.GradScaler(enabled=ranks.device.type == "cuda")
        if state:
            for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
                optimiser.load_state_dict(saved)
            if state["scaler"]:
                self.scaler.load_state_dict(state["scaler"])
            say(f"Resuming after step {self.position.total_steps}.")
        else:
            if settings.fine_tunes and self.corpus.held_out and ranks.leads:
                self.position.before = self.score(course.objective(self.stages[-1]), self.stages[-1]).figures()
                say(f"Before: {self.in_words(self.position.before)}.")
            self.position.preparing = ranks.agree(time.monotonic() - started)
        self.save()

    def train_stage(self) -> None:
        settings, ranks, position = self.settings, self.ranks, self.position
        stage = self.stages[position.stage]
        on_gpu = ranks.device.type == "cuda"
        batches = self.course.batches(self.corpus, stage, (settings.seed, position.stage))
        objective = self.course.objective(stage).to(ranks.device).train()
        model: nn.Module = objective
        if ranks.count > 1:
            model = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=stage.stride > 4)
        steps = range(min(position.step, len(batches) - 1), len(batches))
        loader = DataLoader(batches, batch_size=None, sampler=steps, num_workers=8 * on_gpu, pin_memory=on_gpu)
        budget = 60 * (settings.minutes or 0)
        budget = stage.share * max(budget - position.preparing, LEAST_TRAINING_SHARE * budget)

        def progress() -> float:
            """How far the stage is, from 0 to 1: by its steps or by its share of the time, whichever is further."""
            by_time = position.seconds / budget if budget else 0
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
        self.position = replace(position, stage=position.stage + 1, step=0, seconds=0.0, best=-1.0)
        self.save()

    def update(self, model: nn.Module, batch: PaperBatch | LiteBatch, rate: float) -> float:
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

    def score(self, objective: PaperObjective | LiteObjective, stage: Stage) -> Score:
        objective.to(self.ranks.device).eval()
        score = validate(objective.predict_clip, self.corpus.held_out, self.settings.size_of(stage), self.ranks.device)
        objective.train()
        return score

    def in_words(self, figures: dict[str, float]) -> str:
        what = "agreement with the teacher on held-out footage" if self.settings.teacher else "held-out scores"
        return f"{what} S {figures['s_measure']:.4f}, MAE {figures['mae']:.4f}, max F {figures['max_f']:.4f}"

    def compare_scores(self) -> None:
        """End a fine-tuning with its scores before, and those of `best.pth`."""
        before, after = self.position.before, self.position.after
        if before and after:
            self.say(f"Before: {self.in_words(before)}.")
            self.say(f"After:  {self.in_words(after)}.")
            if self.settings.ckpt and after["s_measure"] < before["s_measure"]:
                self.say("Training lowered the S-measure. Keep the earlier weights, or try more data or a lower --lr.")

    def keep_if_best(self, objective: PaperObjective | LiteObjective, stage: Stage) -> Score | None:
        """Write `best.pth` at the stage's best held-out S-measure, or always if nothing is held out."""
        score = self.score(objective, stage) if self.corpus.held_out else None
        if stage.stride == 1 and (score is None or score.s_measure >= self.position.best):
            self.position.best = score.s_measure if score else -1
            self.position.after = score.figures() if score else None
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
            save_run(self.settings, content)
