"""Drawing an output frame from an input frame and its saliency map.

Compositing works directly on the encoder's planes, so YUV video is never converted to RGB and back.
"""

import av
import cv2
import numpy as np

from ...images import resize, to_frame_size
from ...refinement.colours import decontaminate
from ..frame import FULL, LIMITED, RGB, Frame, convert, planes, unpremultiplied
from ..reading.source import Header
from ..settings import MAP_MODES, Settings
from .background import Background

TINT, TINT_OPACITY = "#ff3050", 0.5
GREEN_SCREEN = "#00b140"
# Alpha up to this value of 255 becomes zero. Such pixels are barely visible, but their colours could be recovered.
ALPHA_THRESHOLD = 26
BLUR_SIGMA = 1 / 60  # At strength 1, the Gaussian's sigma is this fraction of the frame's longer side.
BLUR_WORKING_SIZE = 240  # The background is shrunk to about this many pixels on its longer side before it is blurred.
CUT_EDGE_WINDOW = 7  # A pixel is at the input's transparent edge if a square of this size around it is not opaque.

_FULL_TO_LIMITED_RANGE = np.linspace(16, 235, 256).round().astype(np.uint8)


class Renderer:
    """Draws the frames of one output, in the mode that `settings` names.

    `layout` is yuv420p or yuv444p with a YUV colour `matrix`, or gbrp with the matrix RGB. The frames come out in
    `pixel_format`, which is `layout` except that a cut-out adds an alpha plane and an RGB map is grey.

    What is transparent in the input is never part of the object. The modes overlay, blur and crop add the input's alpha
    plane to an RGB frame, and show transparent pixels as black in a YUV frame.
    """

    def __init__(self, settings: Settings, header: Header, layout: str, matrix: int) -> None:
        self._input_name = header.name
        self._has_lost_alpha = False
        self._settings, self._layout, self._matrix = settings, layout, matrix
        self._black = (0, 0, 0) if matrix == RGB else (16, 128, 128)
        self._background: Background | None = None
        self.pixel_format = layout
        if settings.mode == "cutout":
            self.pixel_format = layout.replace("yuv", "yuva").replace("gbr", "gbra")
        elif settings.mode in MAP_MODES and matrix == RGB:
            self.pixel_format = "gray"
        elif settings.mode == "overlay":
            self._background = Background(TINT, layout, matrix, header.stopped)
        elif settings.mode == "replace":
            self._background = Background(settings.background or GREEN_SCREEN, layout, matrix, header.stopped)

    def render(self, frame: Frame, saliency: np.ndarray) -> av.VideoFrame:
        """Return the output frame. `saliency` may have any size, and is either uint8 or floats in [0, 1]."""
        mode = self._settings.mode
        shows_transparency = frame.alpha is not None and mode in ("overlay", "blur", "crop")
        keeps_alpha = shows_transparency and self._matrix == RGB
        self._has_lost_alpha |= shows_transparency and not keeps_alpha
        if mode == "crop":  # The frame is already cropped.
            return (
                unpremultiplied(frame.av_frame) if keeps_alpha else convert(frame.av_frame, self._layout, self._matrix)
            )
        height, width = frame.shape
        # Drawing on a new frame also drops the source's side data, such as its rotation and EXIF.
        output = av.VideoFrame(width, height, "gbrap" if keeps_alpha else self.pixel_format)
        output.colorspace = self._matrix
        output.color_range = FULL if self._matrix == RGB else LIMITED
        scale = (1 if saliency.dtype == np.uint8 else 255) * (TINT_OPACITY if mode == "overlay" else 1)
        mask = saliency if scale == 1 else cv2.convertScaleAbs(saliency, alpha=scale)
        if frame.alpha is not None:
            mask = to_frame_size(mask, frame.shape)
            # The blur must leave out transparent pixels, as it does the object. Other modes limit the map to the
            # input's alpha. Multiplying the two would thin out an edge that is soft in both.
            mask = np.where(frame.alpha, mask, np.uint8(255)) if mode == "blur" else cv2.min(mask, frame.alpha)
        if mode in MAP_MODES:
            self._draw_mask(mask, planes(output))
        else:
            pixels = frame.av_frame if shows_transparency and not keeps_alpha else unpremultiplied(frame.av_frame)
            self._composite(frame, planes(convert(pixels, self._layout, self._matrix)), mask, planes(output))
        if keeps_alpha:
            planes(output)[3][:] = frame.alpha
        return output

    def notes(self) -> list[str]:
        notes = self._background.notes if self._background else []
        if self._has_lost_alpha:
            return [*notes, f"The transparent pixels of {self._input_name} are black. --format png would keep them."]
        return notes

    def close(self) -> None:
        if self._background:
            self._background.close()

    def _draw_mask(self, mask: np.ndarray, targets: list[np.ndarray]) -> None:
        luma, *chroma = targets
        luma[:] = to_frame_size(mask if self._matrix == RGB else cv2.LUT(mask, _FULL_TO_LIMITED_RANGE), luma.shape)
        for plane in chroma:
            plane[:] = 128

    def _composite(self, frame: Frame, sources: list[np.ndarray], mask: np.ndarray, targets: list[np.ndarray]) -> None:
        mode = self._settings.mode
        # Subsampled chroma planes need an alpha of the same, smaller size.
        alphas = {shape: self._alpha(mask, shape) for shape in {plane.shape for plane in sources}}
        if mode in ("cutout", "replace") and not self._settings.raw:
            cleaned = decontaminate(frame, sources, alphas, self._matrix == RGB)
            sources = cleaned if frame.alpha is None else _restore_cut_edges(cleaned, sources, frame.alpha)
        background = self._background.planes_behind(frame) if self._background else []
        for index, source in enumerate(sources):
            alpha, target = alphas[source.shape], targets[index]
            if mode == "overlay":  # The "background" is the tint, and it goes in front of the object.
                _blend(background[index], source, alpha, target)
            elif mode == "replace":
                _blend(source, background[index], alpha, target)
            elif mode == "blur":
                _blend(source, _blurred_background(source, mask, self._settings.blur or 1), alpha, target)
            else:  # A cut-out's transparent pixels are black, so that the old background is not left in the file.
                target[:] = self._black[index]
                cv2.copyTo(source, alpha, target)
        if mode == "cutout":
            targets[3][:] = alphas[frame.shape]

    def _alpha(self, mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        alpha = to_frame_size(mask, shape)
        if self._settings.mode == "overlay":
            return alpha
        return cv2.threshold(alpha, ALPHA_THRESHOLD, 0, cv2.THRESH_TOZERO)[1]


def _restore_cut_edges(cleaned: list[np.ndarray], originals: list[np.ndarray], alpha: np.ndarray) -> list[np.ndarray]:
    """Undo decontamination next to the input's transparent pixels, where no old background is mixed into the object."""
    interior = cv2.erode(alpha, np.ones((CUT_EDGE_WINDOW, CUT_EDGE_WINDOW), np.uint8))
    return [
        np.where(to_frame_size(interior, plane.shape) == 255, plane, original)
        for plane, original in zip(cleaned, originals, strict=True)
    ]


def _blend(foreground: np.ndarray, background: np.ndarray, alpha: np.ndarray, target: np.ndarray) -> None:
    """Write `foreground` over `background` to `target`. To save time, only the bounding box of `alpha` is mixed."""
    target[:] = background
    left, top, width, height = cv2.boundingRect(alpha)
    if width:
        box = np.s_[top : top + height, left : left + width]
        foreground, background, alpha, target = foreground[box], background[box], alpha[box], target[box]
        # uint8 subtraction saturates at zero, so the positive and negative differences are applied separately.
        cv2.add(background, cv2.multiply(cv2.subtract(foreground, background), alpha, scale=1 / 255), target)
        cv2.subtract(target, cv2.multiply(cv2.subtract(background, foreground), alpha, scale=1 / 255), target)


def _blurred_background(plane: np.ndarray, mask: np.ndarray, strength: float) -> np.ndarray:
    """Blur by normalised convolution. The object gets almost no weight, so its colours do not spread into a halo."""
    shrink = max(int(max(plane.shape) * min(strength, 1)) // BLUR_WORKING_SIZE, 1)
    size = max(plane.shape[1] // shrink, 1), max(plane.shape[0] // shrink, 1)
    weight = 1.001 - cv2.resize(mask, size) / np.float32(255)  # It stays above zero, because we divide by it.
    weighted = cv2.resize(plane, size, interpolation=cv2.INTER_AREA).astype(np.float32) * weight
    sigma = strength * BLUR_SIGMA * max(size)
    blurred = cv2.divide(cv2.GaussianBlur(weighted, (0, 0), sigma), cv2.GaussianBlur(weight, (0, 0), sigma))
    return resize(cv2.convertScaleAbs(blurred), *plane.shape)
