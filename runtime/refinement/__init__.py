"""Refinement: from a video's frames to steady maps whose edges follow the picture, with any engine.

    frames -> `second_look` (`following` picks the window) -> `steadying` -> `edges` -> full-size maps

`newcomers` notices what enters outside that window, and `screens` handles green and blue backgrounds.
`foreground` then takes the old background out of the colours at the edges, for a cut-out.
"""

from .edges import fit_edges
from .patch import Found
from .refiner import Refiner
from .views import FrameView, RgbView, Window

__all__ = ["Found", "FrameView", "Refiner", "RgbView", "Window", "fit_edges"]
