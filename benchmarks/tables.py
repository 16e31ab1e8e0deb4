"""Prints `mam-bench`'s results as a table."""

import textwrap
from typing import Any

from runtime.clips import CLIP_FRAMES
from runtime.command import print_table
from runtime.spec import PRECISION_BITS

Row = dict[str, Any]
CAUSE_WIDTH = 50  # The reason why a baseline did not run is wrapped after this many characters.


def speed_up(row: Row, rows: list[Row], network: str = "paper") -> float | None:
    """Return how many times faster the row is than the fastest comparable baseline, or None if there is none.

    A comparable baseline runs `network`, in the row's precision or a higher one.
    """
    times = [
        other["host_to_host"]["median_ms"]
        for other in rows
        if not other["ours"]
        # Older JSON results name no network, as all their baselines were the paper's.
        and other.get("network", "paper") == network
        and PRECISION_BITS[other["precision"]] >= PRECISION_BITS[row["precision"]]
    ]
    return min(times) / row["host_to_host"]["median_ms"] if times else None


def print_speed(result: dict[str, Any]) -> None:
    """Print each contender's size, cost and speed, as Tables II and III of the MMN-VSOD paper do.

    Args:
        result: What `benchmarks.speed.benchmark` returns, or the content of a `mam-bench --json` file.
    """
    hardware, paper, size = result["hardware"], result["published"], result["size"]
    lines = [_cells(row, result) for row in result["rows"]]
    header = list(lines[0])
    for failure in result.get("not_run", ()):
        when = f" at batch {failure['batch']}" if failure["batch"] > 1 else ""
        cause = textwrap.fill(f"Not run{when}: {failure['cause']}", CAUSE_WIDTH)
        lines += [{"": line} for line in [failure["name"], *textwrap.indent(cause, "  ").splitlines()]]
    lines.append(
        {
            "": "Paper (published, not measured here)",
            "Model\nMiB": str(paper["model_mib"]),
            "GMAC": str(paper["gmacs"]),
            "Host to host ms\nmedian / p99": str(paper["ms"]),
        }
    )
    cpu = ", ".join([hardware["cpu"], f"{hardware['cores']} cores", *hardware["instruction_sets"]])
    title = (
        f"One clip of {CLIP_FRAMES}x{size}x{size}, {result['network']} network ({result['backbone']}), "
        f"on {hardware.get('gpu', cpu)}; {result['runs']} runs"
    )
    print_table(title, header, [[line.get(column, "") for column in header] for line in lines])
    _print_notes(result)


def _cells(row: Row, result: dict[str, Any]) -> dict[str, str]:
    """Return the text of one row's cells, by column heading."""

    def number(value: float | None, decimals: int) -> str:
        return "" if value is None else f"{value:.{decimals}f}"

    def latency(figures: dict[str, float] | None) -> str:
        return f"{figures['median_ms']:.4g} / {figures['p99_ms']:.4g}" if figures else ""

    rows, network = result["rows"], result["network"]
    cells = {
        "": f"{row['name']} ({row['precision'].upper()}, {row['library']})" if row["ours"] else row["name"],
        "Million\nparameters": number(row["parameters"] / 1e6, 1),
        "Model\nMiB": number(row["model_mib"], 0),
        "GMAC": number(row["gmacs"], 1),
    }
    if result["device"] != "cpu":
        cells["Compute ms\nmedian / p99"] = latency(row["compute"])
    cells["Host to host ms\nmedian / p99"] = latency(row["host_to_host"])
    if network == "paper":
        cells["Speed-up"] = number(speed_up(row, rows), 2)
    else:
        is_same_network = row.get("network") == network
        cells[f"Speed-up\nover {network}"] = number(speed_up(row, rows, network), 2) if is_same_network else ""
        cells["Speed-up\nover paper"] = number(speed_up(row, rows), 2)
    for batch in rows[0]["fps"]:
        cells[f"FPS\nbatch {batch}"] = number(row["fps"].get(batch), 1)
    cells["Opens\nin s"] = number(row["open_seconds"], 2)
    cells["Peak\nMB"] = number(row["peak_memory_mb"], 0)
    verdict = " FAILED" if row["parity"] is False else ""
    cells["Error\nmean / max"] = f"{row['error']['mean']:.1e} / {row['error']['max']:.1e}{verdict}"
    return cells


def _print_notes(result: dict[str, Any]) -> None:
    rows, paper, network = result["rows"], result["published"], result["network"]
    print("Speed-up is over the fastest baseline that ran at the same precision or a higher one.")
    if any(row.get("allows_tf32") and row["precision"] == "fp32" for row in rows):
        print("TF32 is TensorRT's default, so it counts as FP32 here. It is less precise than our FP32 engines.")
    if result["stock"]["seeded"]:
        print(
            f"Over {network}, the baselines are those marked ({network}): the same network without our rewrites.\n"
            f"Over paper, they are another network: the paper's {result['stock']['backbone']}, with seeded weights. "
            f"Its published S-measure on DAVIS is {paper['s_measure']}. mam-eval scores these engines."
        )
    print("Error is against the row's own network in PyTorch FP32, on a synthetic clip.")
    print(
        f"Published: {paper['backbone']} at {paper['size']}, on an {paper['hardware']}, "
        f"and {paper['batched_fps']} FPS batched."
    )
    if peak := result["peak_tmacs"]:
        first = rows[0]
        tmacs = max(first["fps"].values()) / CLIP_FRAMES * first["gmacs"] / 1000
        print(
            f"At best, {first['name']} does {tmacs / peak:.0%} of this GPU's measured FP16 peak of {peak:.0f} TMAC/s."
        )
