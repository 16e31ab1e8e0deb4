"""`--mode boxes`: one line of JSON for each frame, with a bounding box and a track ID for each salient object."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from math import hypot
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...images import to_frame_size
from ...streams import print_now
from ..stages import MappedFrame
from .sinks import PeriodicSync, Sink

BOXES_FORMAT = 1
SALIENCY_THRESHOLD = 0.5
MIN_OBJECT_AREA = 1e-4  # A region that covers less than this fraction of the frame gets no box.

MAX_ABSENCE = 1.0  # An object that is not detected keeps its ID for this many seconds.
# A box that does not overlap a track's expected box can still match it, if it is near enough and similar in size.
# The search radius is the object's size, plus the distance that it may have moved unexpectedly. That distance is a
# speed in frame diagonals per second, times the time since the object was last seen, up to MAX_SEARCH_SECONDS.
MAX_SPEED = 6.0  # This applies to a new track, whose velocity is unknown.
MAX_SPEED_CHANGE = 2.0  # This applies once the velocity is known.
MAX_SEARCH_SECONDS = 0.08
MAX_SIZE_RATIO = 3.0
# These are the costs of a match. For scale, a distance equal to the object's size costs 1.
RESIZING_COST = 0.5  # This multiplies the logarithm of the size ratio.
STOPPING_COST = 0.1  # This is added for a match at the last position instead of the predicted one.
ABSENCE_COST = 1.0  # This is added for each second since the track was last seen.
NEW_TRACK_COST = 0.3  # Newer tracks pay up to this, so an object that splits and rejoins keeps its original ID.
MIN_OCCLUDED_AREA = 0.25  # A box below this fraction of an object's area that merges with it is a part of the object.


class BoxPrinter(Sink):
    """Writes the lines to standard output. `origin` is the input's timestamp, in seconds, that becomes zero."""

    def __init__(self, origin: Fraction) -> None:
        super().__init__()
        self._origin = origin
        self._tracker = Tracker()

    def _write(self, mapped: MappedFrame) -> None:
        frame = mapped.frame
        height, width = frame.shape
        saliency = to_frame_size(mapped.saliency, frame.shape)
        boxes = _find_boxes(saliency if frame.alpha is None else saliency * (frame.alpha > 0))
        if mapped.after_cut:
            self._tracker.reset()
        rectangles = [(box["x"], box["y"], box["width"], box["height"]) for box in boxes]
        ids = self._tracker.update(rectangles, frame.seconds, hypot(width, height))
        line = {
            "version": BOXES_FORMAT,
            "frame": self.frames,
            "time": round(float(frame.pts * frame.time_base - self._origin), 6),
            "width": width,
            "height": height,
            "cut": mapped.after_cut,
            "boxes": [box | {"id": track_id} for box, track_id in zip(boxes, ids, strict=True)],
        }
        self._write_line(json.dumps(line))

    def _write_line(self, line: str) -> None:
        print_now(line)


class BoxSink(BoxPrinter):
    """Writes the lines to a file."""

    def __init__(self, path: Path, live: bool, origin: Fraction) -> None:
        super().__init__(origin)
        self._file = path.open("xb", buffering=0)
        self._sync = PeriodicSync(self._file) if live else None

    def _write_line(self, line: str) -> None:
        """Write the whole line or, if the disk is full, none of it."""
        start = self._file.tell()
        remaining = f"{line}\n".encode()
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError:
            self._file.truncate(start)
            raise
        if self._sync:
            self._sync.sync_if_due()

    def finish(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


def _find_boxes(saliency: np.ndarray) -> list[dict[str, Any]]:
    """Return a box for each connected component of the thresholded map, largest first."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats((saliency > SALIENCY_THRESHOLD).view(np.uint8))
    boxes = []
    for label, (x, y, w, h, area) in enumerate(stats[1:].tolist(), 1):  # Label 0 is the background.
        if area >= MIN_OBJECT_AREA * saliency.size:
            box = np.s_[y : y + h, x : x + w]
            score = round(float(saliency[box][labels[box] == label].mean()), 4)
            boxes.append({"x": x, "y": y, "width": w, "height": h, "area": area, "score": score})
    return sorted(boxes, key=lambda box: -box["area"])


class _Box(NamedTuple):
    centre: np.ndarray  # (x, y) in pixels.
    size: np.ndarray  # (width, height) in pixels.
    seconds: float


@dataclass
class _Track:
    id: int
    first_seen: float  # The time of the track's first frame, in seconds.
    last: _Box
    last_unshared: _Box  # The last box that contained no other tracked object.
    velocity: np.ndarray | None = None  # The centre's velocity in pixels per second, once it is known.

    def predict(self, seconds: float) -> _Box:
        centre, size, last_seen = self.last_unshared
        if self.velocity is not None:
            centre = centre + self.velocity * (seconds - last_seen)
        return _Box(centre, size, seconds)

    def update_motion(self, box: _Box) -> None:
        previous = self.last_unshared
        self.last_unshared = box
        if box.seconds > previous.seconds:
            # A box that grows at one edge shifts its centre even if the object stands still, so discount that much.
            shift = box.centre - previous.centre
            shift = np.sign(shift) * np.maximum(np.abs(shift) - np.abs(box.size - previous.size) / 2, 0)
            velocity = shift / (box.seconds - previous.seconds)
            self.velocity = velocity if self.velocity is None else (self.velocity + velocity) / 2


class Tracker:
    """A multi-object tracker with a constant-velocity model and greedy matching. IDs start at 1 and are not reused."""

    def __init__(self) -> None:
        self._ids = count(1)
        self._tracks: list[_Track] = []
        self._previous_seconds = -np.inf

    def reset(self) -> None:
        """End all tracks. Call this at a scene cut."""
        self._tracks = []

    def update(self, rectangles: Sequence[Sequence[int]], seconds: float, diagonal: float) -> list[int]:
        """Return an ID for each (x, y, width, height) in the next frame. Its `diagonal` is in pixels too."""
        # A track from the previous frame is always kept, however long that frame was shown.
        oldest_kept = min(seconds - MAX_ABSENCE, self._previous_seconds)
        self._tracks = [track for track in self._tracks if track.last.seconds >= oldest_kept]
        self._previous_seconds = seconds
        boxes = [_Box(np.array([x + w / 2, y + h / 2]), np.array([w, h]), seconds) for x, y, w, h in rectangles]
        matches = self._match(boxes, seconds, diagonal) if self._tracks and boxes else {}
        matched_ids = {track.id for track in matches.values()}
        unmatched = [track.predict(seconds) for track in self._tracks if track.id not in matched_ids]
        unmatched_centres, unmatched_sizes = _centres_and_sizes(unmatched)
        unmatched_areas = unmatched_sizes.prod(1)
        for index, box in enumerate(boxes):
            if index not in matches:
                matches[index] = _Track(next(self._ids), seconds, box, box)
                self._tracks.append(matches[index])
                continue
            track = matches[index]
            track.last = box
            # Two objects that cross merge into one box, which leaves one track unmatched inside it. Both tracks then
            # keep their velocities, so that each finds the right object when the two separate.
            is_large = unmatched_areas >= MIN_OCCLUDED_AREA * track.last_unshared.size.prod()
            is_inside = (np.abs(unmatched_centres[is_large] - box.centre) <= box.size / 2).all(1)
            if not is_inside.any():
                track.update_motion(box)
        return [matches[index].id for index in range(len(boxes))]

    def _match(self, boxes: list[_Box], seconds: float, diagonal: float) -> dict[int, _Track]:
        """Map the indices of boxes to existing tracks, taking the cheapest pairs first."""
        tracks = self._tracks
        absences = np.array([[seconds - track.last.seconds] for track in tracks])
        ages = np.array([[seconds - track.first_seen] for track in tracks])
        speeds = np.array([[MAX_SPEED if track.velocity is None else MAX_SPEED_CHANGE] for track in tracks])
        margins = speeds * diagonal * np.minimum(absences, MAX_SEARCH_SECONDS)
        if_moving = _match_costs([track.predict(seconds) for track in tracks], boxes, margins)
        if_stopped = _match_costs([track.last for track in tracks], boxes, margins) + STOPPING_COST
        newness = 1 - ages / (ages.max() or 1)
        costs = np.minimum(if_moving, if_stopped) + ABSENCE_COST * absences + NEW_TRACK_COST * newness
        is_possible = np.isfinite(costs)
        cheapest_first = np.argwhere(is_possible)[costs[is_possible].argsort(kind="stable")]
        matches: dict[int, _Track] = {}
        taken: set[int] = set()
        for track_index, box_index in cheapest_first.tolist():
            if track_index not in taken and box_index not in matches:
                matches[box_index] = tracks[track_index]
                taken.add(track_index)
        return matches


def _centres_and_sizes(boxes: list[_Box]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres and the sizes, each of shape (len(boxes), 2)."""
    pairs = np.array([(box.centre, box.size) for box in boxes], np.float32).reshape(-1, 2, 2)
    return pairs[:, 0], pairs[:, 1]


def _match_costs(expected: list[_Box], detected: list[_Box], margins: np.ndarray) -> np.ndarray:
    """Return the (expected, detected) cost matrix, with infinity for pairs that cannot be the same object.

    `margins` has a row for each expected box, with the pixels by which its search radius exceeds the box's size.
    """
    expected_x, expected_y, expected_w, expected_h = np.hstack(_centres_and_sizes(expected)).T[..., None]
    x, y, w, h = np.hstack(_centres_and_sizes(detected)).T
    dx, dy = np.abs(x - expected_x), np.abs(y - expected_y)
    distance = np.sqrt(dx**2 + dy**2)
    side, expected_side = np.sqrt(w * h), np.sqrt(expected_w * expected_h)
    resizing = np.abs(np.log(side) - np.log(expected_side))
    overlaps = (2 * dx < w + expected_w) & (2 * dy < h + expected_h)
    is_near = (distance < expected_side + margins) & (resizing < np.log(MAX_SIZE_RATIO))
    return np.where(overlaps | is_near, distance / np.maximum(side, expected_side) + RESIZING_COST * resizing, np.inf)
