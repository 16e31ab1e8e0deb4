"""The table and plot of accuracy against speed, from `mam-bench --json` and `mam-eval --json` on the same engines.

Usage: python -m tools.modes_plot speed.json scores.json... plot.png    (each engine is labelled by its folder)
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

speed, *evaluations = (json.loads(Path(path).read_bytes()) for path in sys.argv[1:-1])
scores = {result["name"]: result for first in evaluations for result in (first, *first["others"])}
rows = [row for row in speed["rows"] if row["ours"]]
stock = max(row["fps"]["1"] for row in speed["rows"] if not row["ours"] and row["precision"] == "fp32")
exact = scores[rows[0]["name"]]["s_measure"]

figure = Figure((7, 3.8), layout="constrained")
axes = figure.subplots()
print("| Mode | S | S lost | MAE | max F | FPS | Over stock FP32 |\n|---|---|---|---|---|---|---|")
for row, marker in zip(rows, "os^vDP*X<>", strict=False):
    name, score, fps = Path(row["name"]).parent.name, scores[row["name"]], row["fps"]["1"]
    s = score["s_measure"]
    figures = (f"{value:.4f}" for value in (s, exact - s, score["mae"], score["max_f"]))
    print("|", " | ".join([name, *figures, f"{fps:.1f}", f"{fps / stock:.2f}"]), "|")
    axes.plot(fps, s, marker, label=name, markersize=8, alpha=0.8)
axes.axvline(stock, color="grey", linestyle=":", label="stock FP32 speed")
hardware = speed["hardware"]
axes.set(xlabel=f"Frames a second ({hardware['cpu']}, {hardware['cores']} cores)", ylabel="S-measure", xlim=0)
axes.grid(alpha=0.3)
figure.legend(loc="outside right upper", frameon=False)
figure.savefig(sys.argv[-1], dpi=110)
