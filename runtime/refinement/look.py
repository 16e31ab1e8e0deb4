"""Showing the network a window of a frame, and reading its answer."""

from dataclasses import dataclass

import numpy as np

from .patch import Patch, to_logits
from .views import FrameView, Window

# Squeezed into a square, a window that is this many times as long as the frame is high hides its objects.
LONGEST = 3
# A longer one is shown as two halves, one above the other. They overlap by this share of each, and are faded together.
OVERLAP = 1 / 4


@dataclass(frozen=True)
class Look:
    """At `window` of `view`. What is said here of wide frames holds for tall ones, turned by a quarter."""

    view: FrameView
    window: Window

    @staticmethod
    def at_whole(view: FrameView) -> "Look":
        return Look(view, Window.whole(view.shape))

    @property
    def is_whole(self) -> bool:
        return self.window.shape == self.view.shape

    def pixels(self, size: int) -> np.ndarray:
        """The network's input."""
        if not self._is_folded:
            return self.view.rgb(self.window, (size, size))
        window = self.window
        half = round(max(window.shape) / (2 - OVERLAP))
        if self._is_wide:
            halves = window._replace(right=window.left + half), window._replace(left=window.right - half)
            return np.vstack([self.view.rgb(part, (size // 2, size)) for part in halves])
        halves = window._replace(bottom=window.top + half), window._replace(top=window.bottom - half)
        return np.hstack([self.view.rgb(part, (size, size // 2)) for part in halves])

    def patch(self, saliency: np.ndarray) -> Patch:
        """From the network's map of `pixels`."""
        logits = to_logits(saliency)
        if self._is_folded:
            logits = _unfolded(logits) if self._is_wide else _unfolded(logits.T).T.copy()
        return Patch(self.window, logits)

    @property
    def _is_folded(self) -> bool:
        return max(self.window.shape) >= LONGEST * min(self.view.shape)

    @property
    def _is_wide(self) -> bool:
        return self.window.shape[1] > self.window.shape[0]


def _unfolded(logits: np.ndarray) -> np.ndarray:
    left, right = np.vsplit(logits, 2)
    shared = round(OVERLAP * len(logits))
    fade = np.linspace(0, 1, shared, dtype=np.float32)
    return np.hstack([left[:, :-shared], (1 - fade) * left[:, -shared:] + fade * right[:, :shared], right[:, shared:]])
