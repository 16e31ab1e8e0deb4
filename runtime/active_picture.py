"""The active picture: the rectangle of a frame that holds the footage, without the bars or the still page around it.

This is the toolkit's only definition of it. The network, the cut detector and the crop all work on this rectangle.

Taking a plain background for bars would lose the subject, so every side of the picture that is not the frame's border
must be a sharp, straight edge. A rectangular subject has such edges too, so one of these must also hold:

- There are bars: two strips of one colour on opposite sides, with nothing in them but captions. One frame shows that.
- There is a page: footage plays inside the rectangle, while its edges and everything outside it stay still.

The search works on a sample, which is the whole frame resized to a small square. A block is a rectangle in the sample's
pixels. Only a few thin strips of the full-size frame are read, to place a block's edges exactly.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from .views import PixelSource, Region

SAMPLE_SIDE = 128
TOLERANCE = 12  # Two colours are the same if no channel differs by more grey levels. This allows for compression noise.

MIN_FRAME_SIDE = 32  # A frame with a shorter side, in pixels, is never searched.
MIN_BLOCK_SIDE = 1 / 8  # Each side of a picture is at least this fraction of the frame's side.
MAX_ASPECT = 3  # A picture's longer side is at most this many times its shorter side.
SLACK = 2  # A block's side may be this many of the sample's pixels away from the true edge.
MIN_EDGE_STEP = 8  # Along half of an edge, neighbouring lines of the frame must differ by this many grey levels.

# Product photos are often padded with white or a colour. So bars that are brighter than MAX_DARK_BAR grey levels are
# accepted from one frame only if the picture's ratio of width to height is one of video's.
MAX_DARK_BAR = 48
VIDEO_ASPECTS = (16 / 9, 9 / 16, 4 / 3)
MAX_BAR_SHADING = 3  # The lines of a bar differ from each other by at most this many grey levels.

MIN_PLAYING = 0.003  # Footage plays in a rectangle once this fraction of its pixels has changed.
PAGE_SEARCH_INTERVAL = 8  # After a shot's first frames, a page is searched for only once in this many frames.
HOLD_FRAMES = 50  # After the picture has had to grow, it stays whole for this many frames, so that it cannot flicker.

_SQUARE = np.ones((3, 3), np.uint8)
_LETTER_GAP = np.ones((1, 11), np.uint8)  # Closing a mask with this kernel joins the letters of a line of text.
_MIN_STROKES = 3  # A row of pixels through a line of text crosses at least this many strokes, on average.
_MAX_BOX_HEIGHT = 8  # A caption's box has at most this many of the sample's rows. Its text may be too small to see.


def read_sample(frame: PixelSource) -> np.ndarray:
    """Return the whole frame as uint8 RGB (SAMPLE_SIDE, SAMPLE_SIDE, 3)."""
    return frame.rgb(Region.whole(frame.shape), (SAMPLE_SIDE, SAMPLE_SIDE))


class _Picture(NamedTuple):
    region: Region  # The rectangle in the frame's pixels.
    block: Region  # The same rectangle in the sample's pixels.
    surround: np.ndarray  # A sample that shows what must stay as it is outside the rectangle.


class PictureTracker:
    """Follows the active picture through frames of one `shape`. It never looks ahead, so it adds no delay."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._picture: _Picture | None = None  # This is None while the picture is the whole frame.
        self._candidate: _Picture | None = None  # A rectangle on a page, in which nothing has played yet.
        self._last_searched: np.ndarray | None = None  # The sample in which a page was last searched for.
        self._frames_searched = 0  # This counts from the shot's start, and is negative while the search is on hold.

    @property
    def region(self) -> Region:
        """The active picture of the latest frame, in that frame's pixels."""
        return self._picture.region if self._picture else Region.whole(self.shape)

    @property
    def block(self) -> Region | None:
        """The active picture in the sample's pixels, or None if it is the whole frame."""
        return self._picture.block if self._picture else None

    def update(self, frame: PixelSource, sample: np.ndarray) -> None:
        """Take the next frame and its sample. The picture grows at once if an object appears outside it."""
        if min(self.shape) < MIN_FRAME_SIDE:
            return
        if self._picture is None:
            if self._frames_searched >= 0:
                self._picture = _find_bars(frame, sample) or self._find_page(frame, sample)
            self._frames_searched += 1
        elif _has_changed_outside(self._picture, sample):
            self._picture = _find_bars(frame, sample)
            self._frames_searched = -HOLD_FRAMES

    def start_shot(self, frame: PixelSource, sample: np.ndarray) -> None:
        """Search afresh, because a scene cut comes just before the frame that `update` was last given."""
        if min(self.shape) < MIN_FRAME_SIDE:
            return
        self._candidate = self._last_searched = None
        self._frames_searched = 0
        # A dark shot may hide most edges of its bars, so one edge that is still in its place keeps the picture.
        if self._picture and not any(_find_edges(frame, self._picture.block)):
            self._picture = None
        self._picture = _find_bars(frame, sample) or self._picture

    def _find_page(self, frame: PixelSource, sample: np.ndarray) -> _Picture | None:
        """Return the candidate once footage has played in it. Without a candidate, search for one."""
        if self._candidate and _has_changed_outside(self._candidate, sample):
            self._candidate = None
        if self._candidate:
            region, block, earlier = self._candidate
            if not _has_played(earlier[block.slices], sample[block.slices]):
                return None
            self._candidate = None
            # A rectangular subject that moves takes its edges along.
            return _Picture(region, block, sample) if _exact_region(frame, block) == region else None
        if self._frames_searched < 4 or self._frames_searched % PAGE_SEARCH_INTERVAL == 0:
            self._candidate = _find_page_candidate(frame, sample, self._last_searched)
            self._last_searched = sample
        return None


def rough_block(image: np.ndarray) -> Region | None:
    """Return the main rectangle that a small RGB image shows on a plain surround, if there is one.

    This is enough to compare two frames without their bars. It is not safe for cropping, as it may cut into a subject.
    """
    colour = _corner_colour(image)
    return None if colour is None else _find_block(_differs(image, _filled(image, colour)))


def _find_bars(frame: PixelSource, sample: np.ndarray) -> _Picture | None:
    """Return the picture between two bars, which are either above and below it, or equally wide on its two sides."""
    colour = _corner_colour(sample)
    if colour is None:
        return None
    surround = _filled(sample, colour)
    content = _differs(sample, surround)
    if not (content[[1, -2]].any(1).all() or content[:, [1, -2]].any(0).all()):
        return None  # Nothing spans the frame. Most subjects on a plain background end here.
    block = _find_block(content)
    if block is None:
        return None
    height, width = block.shape
    is_centred = abs(block.left + block.right - SAMPLE_SIDE) <= SLACK
    if not (width == SAMPLE_SIDE or (height == SAMPLE_SIDE and is_centred)):
        return None
    if _has_object_outside(content, block) or not _are_bars_even(sample, colour, block):
        return None
    region = _exact_region(frame, block)
    if region is None:
        return None
    has_video_aspect = np.isclose(region.shape[1] / region.shape[0], VIDEO_ASPECTS, rtol=0.02).any()
    return _Picture(region, block, surround) if colour.max() <= MAX_DARK_BAR or has_video_aspect else None


def _are_bars_even(sample: np.ndarray, colour: np.ndarray, block: Region) -> bool:
    """Whether every line of the bars matches their `colour` equally well. Dark footage matches it less well."""
    start, end = block.top, block.bottom
    if block.shape[0] == SAMPLE_SIDE:
        sample, start, end = sample.swapaxes(0, 1), block.left, block.right
    lines = sample[np.r_[: start - 1, end + 1 : SAMPLE_SIDE]]
    # Only the best quarter of each line counts, so that a caption does not. A line that a caption fills is left out.
    errors = np.quantile(np.abs(lines - colour).max(2), 0.25, axis=1)
    return bool(np.all((errors <= errors.min() + MAX_BAR_SHADING) | (errors > 4 * TOLERANCE)))


def _find_page_candidate(frame: PixelSource, sample: np.ndarray, earlier: np.ndarray | None) -> _Picture | None:
    """Return a rectangle with straight edges that has changed since the `earlier` sample, or lies on a plain page."""
    changed = None
    if earlier is not None:
        changed = _solid_parts(cv2.morphologyEx(_differs(sample, earlier), cv2.MORPH_CLOSE, _SQUARE))
        left, top, width, height = cv2.boundingRect(changed)
        if min(width, height) >= SAMPLE_SIDE - SLACK:
            return None  # The whole frame is in motion.
        block = Region(left, top, left + width, top + height)
        region = _exact_region(frame, block) if _is_large(block, sample.shape) else None
        if region:
            return _Picture(region, block, sample)
    # Footage from a static camera changes only in part, so look for a rectangle that stands out from the page's colour.
    content = _solid_parts(_differs(sample, _filled(sample, _commonest_colour(sample))))
    count, labels = cv2.connectedComponents(content)
    counted = changed if changed is not None and changed.any() else content
    areas = np.bincount(labels[counted > 0], minlength=count + 1)[1:]  # Label 0 is the page.
    component = (labels == areas.argmax() + 1).view(np.uint8)
    on_page = _find_block(component)
    if on_page is None or _has_object_outside(component, on_page):
        return None
    region = _exact_region(frame, on_page)
    return _Picture(region, on_page, sample) if region else None


def _corner_colour(image: np.ndarray) -> np.ndarray | None:
    """Return the colour that all four corners have, as they do with bars. Nearly all other frames end here."""
    corners = image[:: len(image) - 1, :: image.shape[1] - 1].reshape(4, 3)
    return corners.mean(0).round() if np.ptp(corners, axis=0).max() <= 2 * TOLERANCE else None


def _commonest_colour(sample: np.ndarray) -> np.ndarray:
    colours = sample[::4, ::4].reshape(-1, 3)
    bins = (colours // 16) @ np.array([256, 16, 1])
    return colours[bins == np.bincount(bins).argmax()].mean(0).round()


def _filled(image: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Return an image of the same shape that has only `colour`."""
    return np.tile(colour.astype(np.uint8), (1, image.shape[1], 1)).repeat(len(image), 0)


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a uint8 mask that is 1 where two images have different colours, and 0 elsewhere."""
    return (cv2.inRange(cv2.absdiff(first, second), (0,) * 3, (TOLERANCE,) * 3) == 0).view(np.uint8)  # type: ignore[call-overload]


def _solid_parts(mask: np.ndarray) -> np.ndarray:
    """Remove specks and thin lines from a mask, such as noise, a mouse pointer and most text."""
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, _SQUARE, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))


def _find_block(content: np.ndarray) -> Region | None:
    """Return the main rectangle in a mask. Return None if it is small, or if it has no margins on opposite sides."""
    solid = _solid_parts(content)
    top, bottom = _longest_run(solid.max(1) > 0)
    left, right = _longest_run(solid[top:bottom].max(0, initial=0) > 0)
    if top == bottom:
        return None
    inside = solid[top:bottom, left:right]
    top, bottom = _trim(top, inside.mean(1), solid.shape[0])
    left, right = _trim(left, inside.mean(0), solid.shape[1])
    block = Region(left, top, right, bottom)
    return block if _is_large(block, solid.shape) and _has_opposite_margins(block, solid.shape) else None


def _longest_run(flags: np.ndarray) -> tuple[int, int]:
    """Return the start and the exclusive end of the longest run of true values."""
    padded = np.concatenate([[False], flags, [False]])
    starts, ends = np.flatnonzero(padded[1:] != padded[:-1]).reshape(-1, 2).T
    if not len(starts):
        return 0, 0
    longest = (ends - starts).argmax()
    return int(starts[longest]), int(ends[longest])


def _trim(start: int, coverage: np.ndarray, side: int) -> tuple[int, int]:
    """Drop lines that are less than half covered from both ends of a run, unless the run spans the image's `side`."""
    if len(coverage) >= side - SLACK:
        return 0, side
    covered = start + np.flatnonzero(coverage >= 0.5)
    return (int(covered[0]), int(covered[-1]) + 1) if len(covered) else (0, 0)


def _is_large(block: Region, shape: tuple[int, ...]) -> bool:
    return block.shape[0] >= MIN_BLOCK_SIDE * shape[0] and block.shape[1] >= MIN_BLOCK_SIDE * shape[1]


def _has_opposite_margins(block: Region, shape: tuple[int, ...]) -> bool:
    """A margin on only one side is more likely a plain sky or floor than a bar."""
    return min(block.top, shape[0] - block.bottom) >= SLACK or min(block.left, shape[1] - block.right) >= SLACK


def _has_changed_outside(picture: _Picture, sample: np.ndarray) -> bool:
    return _has_object_outside(_differs(sample, picture.surround), picture.block)


def _has_object_outside(mask: np.ndarray, block: Region) -> bool:
    """Whether the mask has anything outside `block` other than specks, thin lines and captions."""
    outside = mask.copy()
    outside[max(block.top - 1, 0) : block.bottom + 1, max(block.left - 1, 0) : block.right + 1] = 0
    solid = _solid_parts(outside)
    if not solid.any():
        return False
    _, labels, stats, _ = cv2.connectedComponentsWithStats(cv2.morphologyEx(outside, cv2.MORPH_CLOSE, _LETTER_GAP))
    stroke_starts = outside[:, 1:] > outside[:, :-1]
    strokes = np.bincount(labels[:, 1:][stroke_starts], minlength=len(stats))
    _, _, width, height, area = stats.T
    is_text = strokes >= _MIN_STROKES * height
    is_text_box = (area >= 0.9 * width * height) & (height <= _MAX_BOX_HEIGHT)
    is_caption = (width >= 2 * height) & (is_text | is_text_box)
    return not is_caption[labels[solid > 0]].all()


def _has_played(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Whether two images differ by more than a change of lighting and a shift of one pixel can explain."""
    # The image with more contrast is dimmed to match the other, because brightening would also amplify noise.
    faint, strong = sorted((earlier, later), key=lambda image: cv2.meanStdDev(image)[1].sum())
    faint_mean, faint_deviation = cv2.meanStdDev(faint)
    strong_mean, strong_deviation = cv2.meanStdDev(strong)
    gain = (faint_deviation + 0.1) / (strong_deviation + 0.1)
    dimmed = cv2.transform(strong, np.hstack([np.diagflat(gain), faint_mean - gain * strong_mean]))
    nearest = cv2.min(cv2.max(faint, cv2.erode(dimmed, _SQUARE)), cv2.dilate(dimmed, _SQUARE))
    return bool(_differs(faint, nearest)[1:-1, 1:-1].mean() >= MIN_PLAYING)


def _exact_region(frame: PixelSource, block: Region) -> Region | None:
    """Return `block` in the frame's pixels. Return None unless it has straight edges and a picture's proportions."""
    if not _has_opposite_margins(block, (SAMPLE_SIDE, SAMPLE_SIDE)):
        return None
    sides = []
    for border, edge in zip(Region.whole(frame.shape), _find_edges(frame, block), strict=True):
        if edge is None:
            return None
        sides.append(edge or border)
    region = Region(*sides)
    return region if max(region.shape) <= MAX_ASPECT * min(region.shape) else None


def _find_edges(frame: PixelSource, block: Region) -> Iterator[int | None]:
    """Yield where the block's left, top, right and bottom edges lie in the frame, reading one strip for each.

    The value is None for a side that has no straight edge, and 0 for a side that lies on the frame's border.
    """
    rough = block.scaled((SAMPLE_SIDE, SAMPLE_SIDE), frame.shape)
    for index, position in enumerate(rough):
        is_horizontal, is_far_side = index % 2 == 1, index >= 2
        if (SAMPLE_SIDE - block[index] if is_far_side else block[index]) < SLACK:
            yield 0
            continue
        length = frame.shape[0] if is_horizontal else frame.shape[1]
        reach = SLACK * length // SAMPLE_SIDE + 4
        start, end = max(position - reach, 0) // 2 * 2, min(position + reach, length)  # An even start splits no chroma.
        if is_horizontal:
            lines = frame.rgb(rough._replace(top=start, bottom=end), (end - start, SAMPLE_SIDE))
        else:
            lines = frame.rgb(rough._replace(left=start, right=end), (SAMPLE_SIDE, end - start)).swapaxes(0, 1)
        outside = _count_lines_outside(lines[::-1] if is_far_side else lines)
        yield None if outside is None else end - outside if is_far_side else start + outside


def _count_lines_outside(lines: np.ndarray) -> int | None:
    """Return how many of `lines`, which run from outside a picture to inside it, come before its straight edge."""
    steps = np.median(np.abs(np.diff(lines.astype(np.int16), axis=0)).max(2), axis=1)
    edge = int(np.argmax(steps >= steps.max() / 2))
    # Fine texture has large steps everywhere, but an edge is much stronger than the steps outside it.
    is_edge = edge > 0 and steps[edge] >= max(MIN_EDGE_STEP, 3 * np.median(steps[:edge]))
    return edge + 1 if is_edge else None
