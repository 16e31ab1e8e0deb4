"""`mam-eval`'s results as a table."""

from typing import Any

from runtime.command import print_table


def print_scores(results: list[dict[str, Any]]) -> None:
    """Each video and the whole set, with the contenders side by side."""
    measures = {"s_measure": "S", "mae": "MAE", "max_f": "max F"}
    numbered = len(results) > 1
    header = [
        f"{label} ({n})" if numbered else label for n in range(1, len(results) + 1) for label in measures.values()
    ]

    def row(name: str, scores: list[dict[str, float]]) -> list[str]:
        return [name, *(f"{score[key]:.4f}" for score in scores for key in measures)]

    rows = [row(video, [result["videos"][video] for result in results]) for video in results[0]["videos"]]
    for number, result in enumerate(results, 1):
        print(f"({number}) {result['name']}" if numbered else result["name"])
    print_table("", ["Video", *header], [*rows, row(f"All ({results[0]['frames']} frames)", results)])
    for result in (result for result in results if "motion" in result):
        figures = ", ".join(f"{label} {result['motion'][key]:.4f}" for key, label in measures.items())
        print(f"Motion head of {result['name']}, on {result['motion']['frames']} pairs of frames: {figures}")
