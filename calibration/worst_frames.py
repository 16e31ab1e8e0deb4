"""A picture of the frames on which an engine is furthest from FP32."""

import cv2
import numpy as np

from mamnet.metrics import to_grey

from .gate import Gate, Verdict, disagreement

ROWS = 4


def worst_frames(gate: Gate, verdict: Verdict) -> bytes:
    """A PNG with a row for each of the worst clips: its worst frame, FP32's map, the engine's, and their difference."""
    gaps = disagreement(verdict.maps, gate.reference)
    rows = []
    for clip in np.argsort(-gaps.max(1))[:ROWS]:
        at = clip, gaps[clip].argmax()
        maps = gate.reference[at], verdict.maps[at], np.abs(verdict.maps[at] - gate.reference[at])
        rows.append(np.hstack([gate.clips[at][..., ::-1], *(to_grey(m)[..., None].repeat(3, 2) for m in maps)]))
    size = len(rows[0])
    header = np.full((24, 4 * size, 3), 255, np.uint8)
    for column, title in enumerate(("frame", "FP32", "engine", "difference")):
        cv2.putText(header, title, (column * size + 3, 17), cv2.FONT_HERSHEY_SIMPLEX, min(0.5, size / 200), (0, 0, 0))
    return cv2.imencode(".png", np.vstack([header, *rows]))[1].tobytes()
