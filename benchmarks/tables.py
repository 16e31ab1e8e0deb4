"""Results as tables."""

import textwrap
from typing import Any

from runtime.command import print_table
from runtime.spec import PRECISION_BITS


def speed_up(row: dict[str, Any], rows: list[dict[str, Any]]) -> float | None:
    """Over the fastest baseline that has the row's precision or more."""
    bits = PRECISION_BITS[row["precision"]]
    rivals = [other for other in rows if not other["ours"] and PRECISION_BITS[other["precision"]] >= bits]
    times = [other["host_to_host"]["median_ms"] for other in rivals]
    return min(times) / row["host_to_host"]["median_ms"] if times else None


def print_speed(result: dict[str, Any]) -> None:
    """The paper's Tables II and III, for this machine."""
    rows, hardware, paper = result["rows"], result["hardware"], result["published"]
    on_gpu, batches = result["device"] != "cpu", list(rows[0]["fps"])

    def latency(figures: dict[str, float] | None) -> str:
        return f"{figures['median_ms']:.4g} / {figures['p99_ms']:.4g}" if figures else ""

    cells = [
        [
            row["name"] + (f" ({row['precision'].upper()}, {row['library']})" if row["ours"] else ""),
            f"{row['parameters'] / 1e6:.1f}",
            f"{row['model_mib']:.0f}",
            f"{row['gmacs']:.1f}",
            *([latency(row["compute"])] if on_gpu else []),
            latency(row["host_to_host"]),
            f"{ratio:.2f}" if (ratio := speed_up(row, rows)) else "",
            *(f"{row['fps'][batch]:.1f}" if batch in row["fps"] else "" for batch in batches),
            f"{row['open_seconds']:.2f}" if row["open_seconds"] is not None else "",
            f"{row['peak_memory_mb']:.0f}" if row["peak_memory_mb"] is not None else "",
            f"{row['error']['mean']:.1e} / {row['error']['max']:.1e}" + (" FAILED" if row["parity"] is False else ""),
        ]
        for row in rows
    ]
    for failure in result.get("not_run", ()):
        when = f" at batch {failure['batch']}" if failure["batch"] > 1 else ""
        cells.append(
            [f"{failure['name']}\n" + textwrap.indent(textwrap.fill(f"Not run{when}: {failure['cause']}", 50), "  ")]
        )
    header = [
        "",
        "Million\nparameters",
        "Model\nMiB",
        "GMAC",
        *(["Compute ms\nmedian / p99"] if on_gpu else []),
        "Host to host ms\nmedian / p99",
        "Speed-up",
    ]
    header += [*(f"FPS\nbatch {batch}" for batch in batches), "Opens\nin s", "Peak\nMB", "Error\nmean / max"]
    published = ["Paper (published, not measured here)", "", str(paper["model_mib"]), str(paper["gmacs"])]
    published += [*[""] * on_gpu, str(paper["ms"])]
    cpu = ", ".join([hardware["cpu"], f"{hardware['cores']} cores", *hardware["instruction_sets"]])
    where = hardware["gpu"] if on_gpu else cpu
    size, network = result["size"], f"{result['network']} network ({result['backbone']})"
    print_table(
        f"One clip of 4x{size}x{size}, {network}, on {where}; {result['runs']} runs",
        header,
        [*cells, published],
    )
    print("Speed-up is over the fastest baseline that ran at the same precision or a higher one.")
    if result["stock"]["seeded"]:
        print(
            f"The baselines are another network: the paper's {result['stock']['backbone']}, with seeded weights. Its "
            f"published S-measure on DAVIS is {paper['s_measure']}. mam-eval gives that of these engines."
        )
    print("Error is against PyTorch FP32, on a synthetic clip.")
    print(
        f"Published: {paper['backbone']} at {paper['size']}, on an {paper['hardware']}, "
        f"and {paper['batched_fps']} FPS batched."
    )
    if peak := result["peak_tmacs"]:
        share = max(rows[0]["fps"].values()) / 4 * rows[0]["gmacs"] / (1000 * peak)
        print(f"At best, {rows[0]['name']} does {share:.0%} of this GPU's measured FP16 peak of {peak:.0f} TMAC/s.")
