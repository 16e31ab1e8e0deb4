"""Drawing an output frame from an input frame and its saliency map.

Compositing works directly on the encoder's planes, so YUV video is never converted to RGB and back.
"""

from collections.abc import Generator
from contextlib import closing

import av
import cv2
import numpy as np

from ...errors import InputError
from ...images import resize, to_frame_size
from ...refinement.colours import decontaminate
from ..frame import FULL, LIMITED, RGB, Frame, convert, planes
from ..reading.locations import display_name, is_file
from ..reading.source import Source
from ..settings import MAP_MODES, Settings

TINT, TINT_OPACITY = "#ff3050", 0.5
GREEN_SCREEN = "#00b140"
# Alpha up to this value of 255 becomes zero. Such pixels are barely visible, but their colours could be recovered.
ALPHA_THRESHOLD = 26
BLUR_SIGMA = 1 / 60  # As a fraction of the frame's longer side, at strength 1.
BLUR_WORKING_SIZE = 240  # The background is shrunk to about this many pixels on its longer side before it is blurred.
TIMESTAMP_TOLERANCE = 0.001  # Seconds. Some containers round their timestamps to milliseconds.

_FULL_TO_LIMITED_RANGE = np.linspace(16, 235, 256).round().astype(np.uint8)


class Renderer:
    """Draws the frames of one output, in the mode that `settings` names.

    `layout` is yuv420p or yuv444p with a YUV colour `matrix`, or gbrp with the matrix RGB. The frames come out in
    `pixel_format`, which is `layout` except that a cut-out adds an alpha plane and an RGB map is grey.
    """

    def __init__(self, settings: Settings, layout: str, matrix: int) -> None:
        self._settings, self._layout, self._matrix = settings, layout, matrix
        self._black = (0, 0, 0) if matrix == RGB else (16, 128, 128)
        self._background: _Background | None = None
        self.pixel_format = layout
        if settings.mode == "cutout":
            self.pixel_format = layout.replace("yuv", "yuva").replace("gbr", "gbra")
        elif settings.mode in MAP_MODES and matrix == RGB:
            self.pixel_format = "gray"
        elif settings.mode == "overlay":
            self._background = _Background(TINT, layout, matrix)
        elif settings.mode == "replace":
            self._background = _Background(settings.background or GREEN_SCREEN, layout, matrix)

    def render(self, frame: Frame, saliency: np.ndarray) -> av.VideoFrame:
        """`saliency` may have any size, and is either uint8 or floats in [0, 1]."""
        mode = self._settings.mode
        if mode == "crop":  # The frame is already cropped.
            return convert(frame.av_frame, self._layout, self._matrix)
        height, width = frame.shape
        # Drawing on a new frame also drops the source's side data, such as its rotation and EXIF.
        output = av.VideoFrame(width, height, self.pixel_format)
        output.colorspace = self._matrix
        output.color_range = FULL if self._matrix == RGB else LIMITED
        scale = (1 if saliency.dtype == np.uint8 else 255) * (TINT_OPACITY if mode == "overlay" else 1)
        mask = saliency if scale == 1 else cv2.convertScaleAbs(saliency, alpha=scale)
        if mode in MAP_MODES:
            self._draw_mask(mask, planes(output))
        else:
            self._composite(frame, mask, planes(output))
        return output

    def notes(self) -> list[str]:
        return self._background.notes if self._background else []

    def close(self) -> None:
        if self._background:
            self._background.close()

    def _draw_mask(self, mask: np.ndarray, targets: list[np.ndarray]) -> None:
        luma, *chroma = targets
        luma[:] = to_frame_size(mask if self._matrix == RGB else cv2.LUT(mask, _FULL_TO_LIMITED_RANGE), luma.shape)
        for plane in chroma:
            plane[:] = 128

    def _composite(self, frame: Frame, mask: np.ndarray, targets: list[np.ndarray]) -> None:
        mode = self._settings.mode
        sources = planes(convert(frame.av_frame, self._layout, self._matrix))
        # Subsampled chroma planes need an alpha of their own size.
        alphas = {shape: self._alpha(mask, shape) for shape in {plane.shape for plane in sources}}
        if mode in ("cutout", "replace") and not self._settings.raw:
            sources = decontaminate(frame, sources, alphas, self._matrix == RGB)
        background = self._background.planes_at(frame.seconds, *frame.shape) if self._background else []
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


def _blend(front: np.ndarray, back: np.ndarray, alpha: np.ndarray, target: np.ndarray) -> None:
    """Write back + alpha * (front - back) to `target`. To save time, only the bounding box of `alpha` is mixed."""
    target[:] = back
    left, top, width, height = cv2.boundingRect(alpha)
    if width:
        box = np.s_[top : top + height, left : left + width]
        front, back, alpha, target = front[box], back[box], alpha[box], target[box]
        # uint8 subtraction saturates at zero, so the positive and negative differences are applied separately.
        cv2.add(back, cv2.multiply(cv2.subtract(front, back), alpha, scale=1 / 255), target)
        cv2.subtract(target, cv2.multiply(cv2.subtract(back, front), alpha, scale=1 / 255), target)


def _blurred_background(plane: np.ndarray, mask: np.ndarray, strength: float) -> np.ndarray:
    """Blur by normalised convolution. The object gets almost no weight, so its colours do not spread into a halo."""
    shrink = max(int(max(plane.shape) * min(strength, 1)) // BLUR_WORKING_SIZE, 1)
    size = max(plane.shape[1] // shrink, 1), max(plane.shape[0] // shrink, 1)
    weight = 1.001 - cv2.resize(mask, size) / np.float32(255)  # It stays above zero, because we divide by it.
    weighted = cv2.resize(plane, size, interpolation=cv2.INTER_AREA).astype(np.float32) * weight
    sigma = strength * BLUR_SIGMA * max(size)
    blurred = cv2.divide(cv2.GaussianBlur(weighted, (0, 0), sigma), cv2.GaussianBlur(weight, (0, 0), sigma))
    return resize(cv2.convertScaleAbs(blurred), *plane.shape)


class _Background:
    """A colour, an image or a looping video to blend with. `name` is a file's path or a colour in FFmpeg's syntax."""

    def __init__(self, name: str, layout: str, matrix: int) -> None:
        self._layout, self._matrix = layout, matrix
        self.notes: list[str] = []
        self._frames = self._play(name)
        _, self._current = next(self._frames)
        self._upcoming = next(self._frames, None)
        self._start: float | None = None
        self._cached_planes: list[np.ndarray] = []

    def planes_at(self, seconds: float, height: int, width: int) -> list[np.ndarray]:
        """Return the background, scaled and cropped to cover this size. A video starts playing at the first call."""
        if self._start is None:
            self._start = seconds
        while self._upcoming and self._upcoming[0] <= seconds - self._start + TIMESTAMP_TOLERANCE:
            _, self._current = self._upcoming
            self._upcoming = next(self._frames, None)
            self._cached_planes = []
        if not self._cached_planes or self._cached_planes[0].shape != (height, width):
            image = _resize_to_cover(convert(self._current, "rgb24", RGB).to_ndarray(), height, width)
            resized = av.VideoFrame.from_ndarray(image, "rgb24")
            self._cached_planes = planes(convert(resized, self._layout, self._matrix))
        return self._cached_planes

    def close(self) -> None:
        self._frames.close()

    def _play(self, name: str) -> Generator[tuple[float, av.VideoFrame], None, None]:
        """Yield each frame with its time in seconds. A colour or an image gives one frame, and a video never ends."""
        if not is_file(name):
            yield 0, _colour_frame(name)
            return
        loop_start = 0.0
        while True:
            with Source(name) as source, closing(source.frames()) as frames:
                for index, frame in enumerate(frames):
                    if index == 0:
                        first_timestamp = frame.seconds
                    # Each loop finds the same damage again, so keep the longest list of notes.
                    self.notes = max(self.notes, source.notes(), key=len) if loop_start else source.notes()
                    yield loop_start + frame.seconds - first_timestamp, frame.av_frame
            if index == 0:
                return
            loop_start += frame.seconds - first_timestamp + float(frame.duration * frame.time_base)


def _resize_to_cover(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Crop the centre of `image` to the aspect ratio of this size, and resize it."""
    scale = min(image.shape[0] / height, image.shape[1] / width)
    rows, columns = max(round(height * scale), 1), max(round(width * scale), 1)
    top, left = (image.shape[0] - rows) // 2, (image.shape[1] - columns) // 2
    interpolation = cv2.INTER_AREA if scale > 1 else cv2.INTER_CUBIC
    return cv2.resize(image[top : top + rows, left : left + columns], (width, height), interpolation=interpolation)


def _colour_frame(name: str) -> av.VideoFrame:
    """Let FFmpeg parse a colour, by drawing a tiny frame of it."""
    graph = av.filter.Graph()
    try:
        colour = graph.add("color", color=name, size="2x2")
    except av.FFmpegError:
        raise InputError(
            f"--background {display_name(name)} is neither a file nor a colour. "
            "Give an image, a video, a colour name or #rrggbb."
        ) from None
    graph.link_nodes(colour, graph.add("format", "rgb24"), graph.add("buffersink")).configure()
    return graph.vpull()
