"""From a picture and its map to an output frame. It works on the codec's own planes, so video never becomes RGB."""

import av
import cv2
import numpy as np

from ...images import resize
from ...refinement.foreground import own_colours
from ...resizing import to_frame_size
from ..picture import FULL, LIMITED, RGB, Picture, convert, planes
from ..settings import MAP_MODES, Settings
from .backdrop import Backdrop

TINT, TINT_STRENGTH = "#ff3050", 0.5
GREEN_SCREEN = "#00b140"
BLUR = 1 / 60  # Of the frame's longer side, at strength 1.
FAINTEST = 26  # Of 255. What is no more opaque than this is hard to see, but its colours could be brought back.

_TO_LIMITED = np.linspace(16, 235, 256).round().astype(np.uint8)


class Renderer:
    """`layout` is yuv420p or yuv444p with a `matrix`, or gbrp. A cut-out adds alpha, and an RGB mask is grey."""

    def __init__(self, settings: Settings, layout: str, matrix: int) -> None:
        self.mode, self.layout, self.matrix = settings.mode, layout, matrix
        self._is_map = self.mode in MAP_MODES
        self._cleans_edges = self.mode in ("cutout", "replace") and not settings.raw
        self._blur = settings.blur or 1
        self.pixel_format = layout
        if self.mode == "cutout":
            self.pixel_format = layout.replace("yuv", "yuva").replace("gbr", "gbra")
        elif self._is_map and matrix == RGB:
            self.pixel_format = "gray"
        self.backdrop = Backdrop(
            TINT if self.mode == "overlay" else settings.background or GREEN_SCREEN, layout, matrix
        )
        self._black = (0, 0, 0) if matrix == RGB else (16, 128, 128)

    def __call__(self, picture: Picture, saliency: np.ndarray) -> av.VideoFrame:
        """`saliency` has any size, and is uint8 or floats in [0, 1]."""
        # A new frame also carries none of the source's side data, such as its rotation or EXIF.
        frame = av.VideoFrame(picture.frame.width, picture.frame.height, self.pixel_format)
        frame.colorspace, frame.color_range = self.matrix, FULL if self.matrix == RGB else LIMITED
        targets = planes(frame)
        scale = (1 if saliency.dtype == np.uint8 else 255) * (TINT_STRENGTH if self.mode == "overlay" else 1)
        grey = saliency if scale == 1 else cv2.convertScaleAbs(saliency, alpha=scale)
        if self._is_map:
            targets[0][:] = to_frame_size(grey if self.matrix == RGB else cv2.LUT(grey, _TO_LIMITED), picture.shape)
            for chroma in targets[1:]:
                chroma[:] = 128
            return frame
        sources = planes(convert(picture.frame, self.layout, self.matrix))
        alphas = {shape: self._alpha(grey, shape) for shape in {plane.shape for plane in sources}}
        if self._cleans_edges:
            sources = own_colours(picture, sources, alphas, self.matrix == RGB)
        for index, (source, target) in enumerate(zip(sources, targets, strict=False)):
            alpha = alphas[source.shape]
            if self.mode == "cutout":
                # The background must not stay behind, hidden under the alpha.
                target[:] = self._black[index]
                cv2.copyTo(source, alpha, target)
            elif self.mode == "blur":
                _blend(source, _blurred(source, grey, self._blur), alpha, target)
            else:
                backdrop = self.backdrop.at(picture.seconds, *picture.shape)[index]
                front, back = (backdrop, source) if self.mode == "overlay" else (source, backdrop)
                _blend(front, back, alpha, target)
        if self.mode == "cutout":
            targets[3][:] = alphas[picture.shape]
        return frame

    def _alpha(self, grey: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        alpha = to_frame_size(grey, shape)
        return alpha if self.mode == "overlay" else cv2.threshold(alpha, FAINTEST, 0, cv2.THRESH_TOZERO)[1]


def _blend(front: np.ndarray, back: np.ndarray, alpha: np.ndarray, target: np.ndarray) -> None:
    """Only the box around the object is mixed. It is a small part of most frames."""
    target[:] = back
    left, top, width, height = cv2.boundingRect(alpha)
    if width:
        box = np.s_[top : top + height, left : left + width]
        # back + alpha (front - back), with the difference split by sign to stay in uint8.
        cv2.add(back[box], cv2.multiply(cv2.subtract(front[box], back[box]), alpha[box], scale=1 / 255), target[box])
        cv2.subtract(
            target[box], cv2.multiply(cv2.subtract(back[box], front[box]), alpha[box], scale=1 / 255), target[box]
        )


def _blurred(plane: np.ndarray, grey: np.ndarray, strength: float) -> np.ndarray:
    """The background alone, blurred at a small size. Leaving the object out keeps its colours from making a halo."""
    shrink = max(int(max(plane.shape) * min(strength, 1)) // 240, 1)
    size = max(plane.shape[1] // shrink, 1), max(plane.shape[0] // shrink, 1)
    weight = 1.001 - cv2.resize(grey, size) / np.float32(255)
    small = cv2.resize(plane, size, interpolation=cv2.INTER_AREA).astype(np.float32) * weight
    total, count = (cv2.GaussianBlur(values, (0, 0), strength * BLUR * max(size)) for values in (small, weight))
    return resize(cv2.convertScaleAbs(cv2.divide(total, count)), *plane.shape)
