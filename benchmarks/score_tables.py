"""`mam-eval`'s results as a table."""

from typing import Any

from runtime.command import print_table

MEASURES = {"s_measure": "S", "mae": "MAE", "max_f": "max F", "boundary_f": "Boundary F", "flicker": "Flicker"}


def difference(scores: dict[str, Any], first: dict[str, Any]) -> dict[str, float | None]:
    return {key: None if None in (scores[key], first[key]) else scores[key] - first[key] for key in MEASURES}


def print_scores(results: list[dict[str, Any]]) -> None:
    """Each video and the whole set. With several contenders, each has a row, and so has its lead over the first."""
    compared = len(results) > 1

    def cells(scores: dict[str, Any], form: str = ".4f") -> list[str]:
        return ["" if scores[key] is None else format(scores[key], form) for key in MEASURES]

    def rows(name: str, scores: list[dict[str, Any]]) -> list[list[str]]:
        if not compared:
            return [[name, *cells(scores[0])]]
        own = [["" if n > 1 else name, f"({n})", *cells(each)] for n, each in enumerate(scores, 1)]
        leads = (difference(each, scores[0]) for each in scores[1:])
        return own + [["", f"({n}) - (1)", *cells(lead, "+.4f")] for n, lead in enumerate(leads, 2)]

    by_video = [row for name in results[0]["videos"] for row in rows(name, [each["videos"][name] for each in results])]
    for number, result in enumerate(results, 1):
        print(f"({number}) " * compared + result["name"] + ", refined" * result["refined"])
    header = ["Video", *[""] * compared, *MEASURES.values()]
    print_table("", header, by_video + rows(f"All ({results[0]['frames']} frames)", results))
    for result in (result for result in results if "motion" in result):
        motion = result["motion"]
        figures = ", ".join(f"{label} {motion[key]:.4f}" for key, label in MEASURES.items() if key in motion)
        print(f"Motion head of {result['name']}, on {motion['frames']} pairs of frames: {figures}")
