"""The command `mam-train`."""

import os
from contextlib import closing
from typing import Annotated

from runtime.command import FIELDS_AS_OPTIONS, Command, progress_bar, say
from runtime.errors import require

from .recipe import Settings


@Command
def main(*, settings: Annotated[Settings, FIELDS_AS_OPTIONS]) -> None:
    """Train a network. Run the same command again to resume, or under torchrun for several GPUs."""
    require("tensorboard")  # Checked first, because its error names the train extra, which installs everything.
    require("py_sod_metrics")  # Without this check, the run would fail only at the end of its first epoch.
    from .loop import train
    from .step_log import StepLog

    with progress_bar() as bar, closing(StepLog(settings.out / "log", bar)) as log:
        best = train(settings, log.add, say, bar)
    if best.exists() and int(os.environ.get("RANK", 0)) == 0:  # torchrun numbers its processes in RANK.
        say(f"Done: {best}")


if __name__ == "__main__":
    main()
