"""`mam-bench`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from runtime.command import DeviceOption, LibraryOption, command, say
from runtime.errors import AccuracyError
from runtime.files import write_json

from .options import Backbone, Json, json_draft
from .tables import print_speed


@command
def bench_main(
    engine: Annotated[list[Path], Option(metavar="FILE...", help="Engine files made from one checkpoint.")],
    ckpt: Annotated[Path | None, Option(help="That checkpoint. [default: the one that model.json names]")] = None,
    batch: Annotated[list[int] | None, Option(metavar="N...", help="More batch sizes to measure FPS at.")] = None,
    runs: Annotated[int | None, Option(min=1, help="Timed runs. [default: 10 on a CPU, 200 on a GPU]")] = None,
    device: DeviceOption = None,
    library: LibraryOption = None,
    compile: Annotated[bool, Option(help="On a GPU, include torch.compile, which tunes for minutes.")] = True,
    memory: Annotated[
        bool, Option(help="Measure the time to open and the peak memory, in a fresh process for each row.")
    ] = True,
    backbone_file: Backbone = None,
    json: Json = None,
) -> None:
    """Print the paper's MACs and latency table for this machine. Exits with 1 if an engine's results are off."""
    from .speed import benchmark

    with ExitStack() as stack:
        draft = json_draft(stack, json)
        result = benchmark(
            engine, ckpt, batches=batch or (), runs=runs, device=device, compiled=compile, memory=memory, say=say,
            backbone_file=backbone_file, library=library, bars=True,
        )  # fmt: skip
        print_speed(result)
        if draft:
            write_json(draft, result)
    advice = "Export or build it again."
    if failed := [row for row in result["rows"] if row["parity"] is False]:
        raise AccuracyError(
            " ".join(f"{row['name']} is too far from PyTorch. {row.get('second_opinion', advice)}" for row in failed)
        )
