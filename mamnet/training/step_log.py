"""Reports the steps of `mam-train` to TensorBoard, on the progress bar, and as lines on standard error."""

from pathlib import Path

from rich.progress import Progress, TaskID
from torch.utils.tensorboard import SummaryWriter

from runtime.command import say

from .loop import Step

LINES_PER_RUN = 50  # About this many lines are printed, and one more for each validation.


class StepLog:
    """Logs each step. Files are created at the first step, so a refused run and the ranks above 0 leave none."""

    def __init__(self, folder: Path, bar: Progress) -> None:
        self._folder, self._bar = folder, bar
        self._writer: SummaryWriter | None = None
        self._task: TaskID | None = None
        self._losses: list[float] = []  # The losses since the last printed line.
        self._printed_lines = 0

    def add(self, step: Step) -> None:
        count = step.position.total_steps
        thousandths = int(1000 * step.progress)
        if self._writer is None or self._task is None:
            self._writer = SummaryWriter(str(self._folder), purge_step=count)
            self._task = self._bar.add_task("Training", total=1000, completed=thousandths, unit="‰/s")
        figures = step.score.figures() if step.score else {}
        for name, value in {"loss": step.loss, "lr": step.lr, **figures}.items():
            self._writer.add_scalar(name, value, count)
        self._losses.append(step.loss)
        status = f"stage {step.position.stage + 1}, step {count}, loss {sum(self._losses) / len(self._losses):.3f}"
        self._bar.update(self._task, completed=thousandths, description=f"Training, {status}")
        if figures or int(step.progress * LINES_PER_RUN) > self._printed_lines:
            scores = "".join(f", held-out {name} {value:.4f}" for name, value in figures.items())
            say(f"{step.progress:4.0%} {status}, {step.position.total_frames} frames{scores}")
            self._printed_lines = int(step.progress * LINES_PER_RUN)
            self._losses.clear()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
