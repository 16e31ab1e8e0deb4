"""How badly each place of the window would frame what is salient in one frame."""

from typing import NamedTuple

import cv2
import numpy as np

from .window import CropWindow

MOST_PLACES = 257
ALONG, ACROSS = 192, 64  # The size at which a map is read, along the window's way and across it.

FAINT, SURE = 0.2, 0.6  # Saliency counts for nothing up to the first, and in full from the second.
SMALLEST_SUBJECT = 0.001  # Of the frame's area. A smaller one steers the window less.
MOST_OBJECTS = 8
EDGE_LOSS = 0.5  # What lies at the window's edge counts this much less than what lies in its middle.
LOYALTY = 0.6  # An object that the window is on counts this much more than one that it is not on.
HEADROOM, TALLEST = 0.14, 0.76  # In window heights: the room above an object, and how far down from its top it counts.


class Rating(NamedTuple):
    """`missed` is 0 at the place where the window shows the most, and 1 where it shows none of the subject."""

    missed: np.ndarray
    presence: float  # From 0 with nothing salient to 1 with a subject.


class Aim:
    """`offsets` are the places where a `window` may rest: even numbers of pixels, with the centre among them."""

    def __init__(self, window: CropWindow) -> None:
        self._is_vertical = window.is_vertical
        self.offsets = 2 * np.unique(np.linspace(0, window.travel // 2, MOST_PLACES).round())
        # From here on, distances are in window lengths.
        self.places = self.offsets / window.length
        self._cell = (window.travel + window.length) / window.length / ALONG
        self._cells = (np.arange(ALONG) + 0.5) * self._cell
        from_middle = np.abs(self._cells[:, None] - (self.places + 0.5))
        self._inside = np.clip((0.5 - from_middle) / self._cell + 0.5, 0, 1).astype(np.float32)
        self._worth = self._inside * (1 - EDGE_LOSS * np.minimum(2 * from_middle, 1) ** 2).astype(np.float32)
        self.from_centre = np.abs(self.places - window.travel / 2 / window.length)

    def rate(self, saliency: np.ndarray, current: int | None) -> Rating:
        """`current` is the index of the window's place, if it has one yet."""
        objects = self._objects(saliency)
        presence = min(float(objects.sum()) / (SMALLEST_SUBJECT * ALONG * ACROSS), 1)
        missed = presence * self._missed(objects, current) if presence else np.zeros(len(self.places))
        return Rating(missed, presence)

    def _missed(self, objects: np.ndarray, current: int | None) -> np.ndarray:
        shown = objects @ self._worth  # (objects, places)
        most = shown.max(1, keepdims=True) + 1e-9
        # Squaring each object's share makes one whole object worth more than halves of two.
        worth = shown**2 / most
        if current is not None:
            worth *= 1 + LOYALTY * shown[:, current, None] / most
        total = worth.sum(0)
        return 1 - total / (total.max() + 1e-9)

    def _objects(self, saliency: np.ndarray) -> np.ndarray:
        """(objects, ALONG): how much of each of the largest connected regions lies in each cell along the way."""
        turned = saliency.T if self._is_vertical else saliency
        small = cv2.resize(turned, (ALONG, ACROSS), interpolation=cv2.INTER_AREA)
        weights = np.clip((small - FAINT) / (SURE - FAINT), 0, 1)
        count, regions = cv2.connectedComponents((weights > 0).view(np.uint8))
        cells = regions * ALONG + np.arange(ALONG)
        objects = np.bincount(cells.ravel(), weights.ravel(), count * ALONG).reshape(count, ALONG)[1:]
        objects = objects[np.argsort(-objects.sum(1))[:MOST_OBJECTS]]
        if self._is_vertical:
            objects = np.array([self._upper_part(profile) for profile in objects]).reshape(-1, ALONG)
        return objects.astype(np.float32)

    def _upper_part(self, profile: np.ndarray) -> np.ndarray:
        """The object as a plain bar from just above its top, so that a person who does not fit keeps their head."""
        share_above = np.cumsum(profile) / profile.sum()
        top, bottom = self._cells[np.searchsorted(share_above, [0.01, 0.99])]
        bar = (self._cells >= top - HEADROOM) & (self._cells <= min(bottom, top + TALLEST))
        return bar * min(profile.sum() / bar.sum(), profile.max())
