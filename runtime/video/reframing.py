"""`--mode crop`: a window that slides along one axis of the active picture and follows the subject.

The active picture is the frame without any bars or still page around the footage. It may change within a video, but the
output's size may not. So the output always has the size of the window in a frame without bars, and a smaller window is
enlarged to that size.

`_Framing` scores every candidate position of the window on one saliency map. `_Camera` turns those scores into a smooth
path with the Viterbi algorithm. `reframed` buffers frames so that the camera can look ahead, and then crops them.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import av
import cv2
import numpy as np

from ..views import Region
from .frame import Frame, planes
from .reading.source import Header
from .settings import Settings
from .stages import MappedFrame

# Buffering.
LOOK_AHEAD, LIVE_LOOK_AHEAD = 2.0, 0.3  # The camera sees this many seconds ahead in a file and in a live source.
MAX_BUFFERED_BYTES = 2**28  # This is 86 frames of 1080p video, or 21 of 4K.
MAX_BUFFERED_FRAMES = 240

# Cropping.
LANCZOS_LOBES = 3
MIN_SHIFT = 0.01  # A shift of less than this many pixels is invisible, so it is not worth resampling.

# Scoring a position. A "window length" is the window's side along the axis on which it slides.
MAX_POSITIONS = 257
CELLS_ALONG, CELLS_ACROSS = 192, 64  # The map is resized to this grid, along that axis and across it.
LOW_SALIENCY, HIGH_SALIENCY = 0.2, 0.6  # A cell's weight rises from 0 to 1 between these values.
MIN_SUBJECT_AREA = 0.001  # A subject that covers less than this fraction of the picture steers the window less.
MAX_OBJECTS = 8
EDGE_PENALTY = 0.5  # Content at the window's edge counts this much less than content at its centre.
HYSTERESIS = 0.6  # An object that is already in the window counts this much more than one outside it.
HEADROOM, MAX_OBJECT_HEIGHT = 0.14, 0.76  # Show this many window lengths above and below an object's top.
EPSILON = 1e-9

# The path. Costs are in seconds: showing none of the subject for one second costs about 1.
TOLERANCE = 0.02  # A position whose score is within this much of the best one counts as equally good.
RECENTRE_DELAY = 1.0  # Seconds for which the window waits where it lost its subject.
RECENTRE_COST = 0.2  # After that, the cost per second of each window length between the window and the centre.
# These are the costs of moving one window length. Following a subject is cheap. Crossing empty space costs more, so the
# window only leaves for another subject if that one stays.
FOLLOWING_COST, CROSSING_COST = 0.06, 0.5
MAX_FRAME_WEIGHT = 0.5  # A frame that is shown for more than this many seconds does not count more.
TIE_BREAK_DIVISOR = 250  # The first frame's score, divided by this, picks the best start within TOLERANCE.
MOVEMENT_TIE_BREAK = 1.0001  # This factor on the cost of moving picks the stiller of two equal paths.
MIN_PAN = 0.08  # No pan starts for less than this many window lengths, unless the window has little room to move.
EASING, MIN_EASING = 1.2, 0.8  # Seconds over which a pan is spread, with a long look-ahead and with a short one.


def reframed(results: Iterable[MappedFrame], settings: Settings, header: Header) -> Iterator[MappedFrame]:
    """Crop each frame. If `results` raises, the buffered frames are yielded first."""
    look_ahead = LIVE_LOOK_AHEAD if header.live else LOOK_AHEAD
    shot: _Shot | None = None
    try:
        for result in results:
            window = window_for(result.frame, settings, result.picture)
            if not shot or result.after_cut or window != shot.window:
                if shot:
                    yield from shot.flush()
                shot = _Shot(window, result.frame, look_ahead, header.rate)
            yield from shot.push(result)
    except Exception:
        if shot:
            yield from shot.flush()
        raise
    if shot:
        yield from shot.flush()


def window_for(frame: Frame, settings: Settings, picture: Region | None = None) -> "CropWindow":
    """Return the largest window of the wanted aspect ratio in the active `picture`, by default the whole frame."""
    area = whole = Region.whole(frame.shape)
    if picture and picture != whole:
        # Round inwards to even pixels, so that the window splits no chroma sample and shows no line of a bar.
        area = Region(*(side + side % 2 for side in picture[:2]), *(side - side % 2 for side in picture[2:]))
    return CropWindow(*_window_size(area, frame, settings), area, _window_size(whole, frame, settings))


def _window_size(area: Region, frame: Frame, settings: Settings) -> tuple[int, int]:
    """Return the width and height of the largest window in `area`. An area of the wanted ratio is kept whole."""
    height, width = area.shape
    ratio = settings.aspect_ratio / frame.pixel_aspect
    if abs(height * ratio - width) <= 1 or abs(width / ratio - height) <= 1:
        return width, height
    multiple = 1 if settings.format == "png" else 2  # Many players only accept video with even sides.

    def rounded(side: Fraction | int, limit: int) -> int:
        if limit < multiple:
            return limit
        return max(min(round(side / multiple), limit // multiple), 1) * multiple

    if height * ratio < width:
        rows = rounded(height, height)
        return rounded(rows * ratio, width), rows
    columns = rounded(width, width)
    return columns, rounded(columns / ratio, height)


@dataclass(frozen=True)
class CropWindow:
    """A rectangle that spans `area` on one axis and slides along the other. Sizes are in stored pixels."""

    width: int
    height: int
    area: Region  # The part of the frame in which the window moves.
    output_size: tuple[int, int]  # The width and height to which the window is resized.

    @property
    def is_vertical(self) -> bool:
        """Whether the window slides up and down."""
        return self.area.shape[0] - self.height > self.area.shape[1] - self.width

    @property
    def length(self) -> int:
        """The window's side along the axis on which it slides."""
        return self.height if self.is_vertical else self.width

    @property
    def max_offset(self) -> int:
        return max(self.area.shape[0] - self.height, self.area.shape[1] - self.width)

    def cut_out(self, frame: Frame, offset: float) -> Frame:
        """Crop `frame` at `offset` pixels from the top or left of `area`. Sub-pixel offsets keep a slow pan smooth."""
        source = frame.av_frame
        cropped = av.VideoFrame(*self.output_size, source.format.name)
        cropped.colorspace, cropped.color_range = source.colorspace, source.color_range
        cropped.color_primaries, cropped.color_trc = source.color_primaries, source.color_trc
        for plane, target in zip(planes(source), planes(cropped), strict=True):
            plane_offset = offset if plane.shape == frame.shape else offset / 2  # Chroma may have half the size.
            area = self.area.of_plane(plane, frame.shape)
            if self.output_size == (self.width, self.height):
                self._crop_plane(area, target, plane_offset)
            else:
                window = np.empty_like(Region(0, 0, self.width, self.height).of_plane(plane, frame.shape))
                self._crop_plane(area, window, plane_offset)
                target[:] = cv2.resize(window, target.shape[::-1], interpolation=cv2.INTER_CUBIC)
        return replace(frame, av_frame=cropped)

    def _crop_plane(self, plane: np.ndarray, target: np.ndarray, offset: float) -> None:
        """Copy the pixels if `offset` is a whole number, and otherwise resample them with a Lanczos filter."""
        rows, columns = target.shape

        def crop(image: np.ndarray, start: int, margin: int = 0) -> np.ndarray:
            if self.is_vertical:
                return image[start : start + rows + margin, :columns]
            return image[:rows, start : start + columns + margin]

        nearest = round(offset)
        if abs(offset - nearest) < MIN_SHIFT:
            target[:] = crop(plane, nearest)
            return
        distances = np.arange(-LANCZOS_LOBES, LANCZOS_LOBES + 1) - (offset - nearest)
        taps = np.sinc(distances) * np.sinc(distances / LANCZOS_LOBES) * (np.abs(distances) < LANCZOS_LOBES)
        taps = (taps / taps.sum()).astype(np.float32)
        kernel = taps[:, None] if self.is_vertical else taps[None]
        start = max(nearest - LANCZOS_LOBES, 0)
        shifted = cv2.filter2D(crop(plane, start, 2 * LANCZOS_LOBES), -1, kernel, borderType=cv2.BORDER_REPLICATE)
        target[:] = crop(shifted, nearest - start)


class _Shot:
    """Buffers the frames between two scene cuts, so that each is cropped only after the camera has seen later ones."""

    def __init__(self, window: CropWindow, first: Frame, look_ahead: float, rate: Fraction) -> None:
        self.window = window
        frame_bytes = sum(plane.buffer_size for plane in first.av_frame.planes)
        self._capacity = min(MAX_BUFFERED_BYTES // frame_bytes, MAX_BUFFERED_FRAMES)
        self._look_ahead = look_ahead if window.max_offset > 1 else 0
        self._camera = _Camera(window, min(look_ahead, float(self._capacity / rate)))
        self._buffer: deque[MappedFrame] = deque()

    def push(self, mapped: MappedFrame) -> Iterator[MappedFrame]:
        frame = mapped.frame
        saliency = mapped.saliency[self.window.area.scaled(frame.shape, mapped.saliency.shape).slices]
        self._camera.observe(saliency, frame.seconds, float(frame.duration * frame.time_base))
        self._buffer.append(mapped)
        while self._buffer and (
            len(self._buffer) > self._capacity or frame.seconds - self._buffer[0].frame.seconds >= self._look_ahead
        ):
            yield self._crop_oldest()

    def flush(self) -> Iterator[MappedFrame]:
        while self._buffer:
            yield self._crop_oldest()

    def _crop_oldest(self) -> MappedFrame:
        mapped = self._buffer.popleft()
        offset = self._camera.offset_at(mapped.frame.seconds)
        return replace(mapped, frame=self.window.cut_out(mapped.frame, offset))


class _Framing:
    """Scores how much of the subject each candidate position of the window would leave out.

    `offsets` lists the candidates in pixels, and `positions` lists them in window lengths. They include the centre, and
    they are even, so that a window at rest copies subsampled chroma without resampling it.
    """

    def __init__(self, window: CropWindow) -> None:
        self._is_vertical = window.is_vertical
        self.offsets = 2 * np.unique(np.linspace(0, window.max_offset // 2, MAX_POSITIONS).round())
        self.positions = self.offsets / window.length
        cell_size = (window.max_offset + window.length) / window.length / CELLS_ALONG
        self._cell_centres = (np.arange(CELLS_ALONG) + 0.5) * cell_size
        # These arrays have the shape (cells, positions).
        from_centre = np.abs(self._cell_centres[:, None] - (self.positions + 0.5))
        coverage = np.clip((0.5 - from_centre) / cell_size + 0.5, 0, 1).astype(np.float32)
        self._cell_weights = coverage * (1 - EDGE_PENALTY * np.minimum(2 * from_centre, 1) ** 2).astype(np.float32)

    def score(self, saliency: np.ndarray, current: int | None) -> tuple[np.ndarray, float]:
        """Return how much each position leaves out, and the subject's presence. `current` is the window's position.

        The best position scores 0, and a position that shows none of the subject scores 1. Presence runs from 0 for an
        empty map to 1 for a subject of MIN_SUBJECT_AREA or more, and the scores are multiplied by it.
        """
        profiles = self._object_profiles(saliency)
        presence = min(float(profiles.sum()) / (MIN_SUBJECT_AREA * CELLS_ALONG * CELLS_ACROSS), 1)
        if not presence:
            return np.zeros(len(self.positions)), presence
        shown = profiles @ self._cell_weights  # The shape is (objects, positions).
        most_shown = shown.max(1, keepdims=True) + EPSILON
        scores = shown**2 / most_shown  # Squaring makes one whole object score more than halves of two.
        if current is not None:
            scores *= 1 + HYSTERESIS * shown[:, current, None] / most_shown
        total = scores.sum(0)
        return presence * (1 - total / (total.max() + EPSILON)), presence

    def _object_profiles(self, saliency: np.ndarray) -> np.ndarray:
        """Project each of the largest connected components onto the sliding axis, as (objects, CELLS_ALONG)."""
        oriented = saliency.T if self._is_vertical else saliency
        small = cv2.resize(oriented, (CELLS_ALONG, CELLS_ACROSS), interpolation=cv2.INTER_AREA)
        weights = np.clip((small - LOW_SALIENCY) / (HIGH_SALIENCY - LOW_SALIENCY), 0, 1)
        count, labels = cv2.connectedComponents((weights > 0).view(np.uint8))
        bins = labels * CELLS_ALONG + np.arange(CELLS_ALONG)
        sums = np.bincount(bins.ravel(), weights.ravel(), count * CELLS_ALONG)
        profiles = sums.reshape(count, CELLS_ALONG)[1:]  # Label 0 is the background.
        profiles = profiles[np.argsort(-profiles.sum(1))[:MAX_OBJECTS]]
        if self._is_vertical:
            profiles = np.array([self._upper_part(profile) for profile in profiles]).reshape(-1, CELLS_ALONG)
        return profiles.astype(np.float32)

    def _upper_part(self, profile: np.ndarray) -> np.ndarray:
        """Return a flat profile over the object's top, so that a person taller than the window keeps their head."""
        fraction_above = np.cumsum(profile) / profile.sum()
        top, bottom = self._cell_centres[np.searchsorted(fraction_above, [0.01, 0.99])]
        wanted = (self._cell_centres >= top - HEADROOM) & (self._cell_centres <= min(bottom, top + MAX_OBJECT_HEIGHT))
        return wanted * min(profile.sum() / wanted.sum(), profile.max())


@dataclass(frozen=True)
class _ViterbiState:
    """One frame's column of the Viterbi trellis. Both arrays have an entry for each position."""

    seconds: float
    path_costs: np.ndarray  # The cost of the cheapest path that ends at the position in this frame.
    move_costs: np.ndarray  # The cumulative cost of moving there from position 0.

    def cost_of_moving_to(self, position: int) -> np.ndarray:
        return np.abs(self.move_costs - self.move_costs[position])

    @property
    def best_position(self) -> int:
        return int(self.path_costs.argmin())


@dataclass(frozen=True)
class _Pan:
    """A movement by `pixels` between two times in seconds."""

    start: float
    end: float
    pixels: float

    def pixels_left(self, seconds: float) -> float:
        """Return the distance that remains. The curve is smootherstep, whose speed and acceleration end at zero."""
        x = min(max((self.end - seconds) / (self.end - self.start), 0), 1)
        return self.pixels * x**3 * (10 - 15 * x + 6 * x**2)


class _Camera:
    """Finds the window's path through one shot, by fixed-lag Viterbi decoding followed by easing.

    The states are the window's candidate positions. A path pays for the part of the subject that it leaves out in
    each frame, and for the distance that it moves. The cheapest path therefore stays still through jitter, dropouts
    and passers-by. It moves in jumps, and each jump becomes a pan that eases in and out around the time of the jump.

    Call `observe` for each frame, and `offset_at` for the same frame about `look_ahead` seconds later.
    """

    def __init__(self, window: CropWindow, look_ahead: float) -> None:
        self._framing = _Framing(window)
        self._window_length = window.length
        self._spacing = np.diff(self._framing.positions, prepend=0)
        self._from_centre = np.abs(self._framing.positions - window.max_offset / 2 / window.length)
        self._min_pan = min(MIN_PAN * window.length, window.max_offset / 4)
        self._easing = min(max(2 * look_ahead, MIN_EASING), EASING)
        self._latest: _ViterbiState | None = None
        self._undecided: deque[_ViterbiState] = deque()  # The frames whose position may still change.
        self._pans: deque[_Pan] = deque()  # The pans that have not ended yet.
        self._destination: float | None = None  # The offset at which those pans will leave the window.
        self._last_cropped = self._subject_last_seen = -np.inf  # Both are times in seconds.

    def observe(self, saliency: np.ndarray, seconds: float, duration: float) -> None:
        """Run the Viterbi forward step for one more frame."""
        missed, presence = self._framing.score(saliency, self._latest.best_position if self._latest else None)
        loss = np.maximum(missed - TOLERANCE, 0)
        if presence == 1:
            self._subject_last_seen = seconds
        elif seconds - self._subject_last_seen > RECENTRE_DELAY:
            loss += (1 - presence) ** 2 * RECENTRE_COST * self._from_centre
        move_costs = np.cumsum(self._spacing * (FOLLOWING_COST + CROSSING_COST * missed**2))
        before = _cheapest_arrivals(self._latest.path_costs, move_costs) if self._latest else missed / TIE_BREAK_DIVISOR
        path_costs = before + loss * min(duration, MAX_FRAME_WEIGHT)
        self._latest = _ViterbiState(seconds, path_costs - path_costs.min(), move_costs)
        self._undecided.append(self._latest)

    def offset_at(self, seconds: float) -> float:
        """Return the window's offset in pixels for a frame that was observed. Times must not decrease."""
        assert self._latest
        path = self._decide_until(seconds + self._easing / 2)
        if self._destination is None:
            _, self._destination = path[0]
            # The shot's first position is now fixed, so a path that started elsewhere must pay for moving there.
            path_costs = self._latest.cost_of_moving_to(self._latest.best_position)
            self._latest = replace(self._latest, path_costs=path_costs)
        for time, offset in path:
            self._pan_to(offset, time)
        self._last_cropped = seconds
        while self._pans and self._pans[0].end <= seconds:
            self._pans.popleft()
        return float(self._destination - sum(pan.pixels_left(seconds) for pan in self._pans))

    def _decide_until(self, seconds: float) -> list[tuple[float, float]]:
        """Backtrack from the latest frame, and return the final (time, offset) of each frame up to `seconds`."""
        if not self._undecided or self._undecided[0].seconds > seconds:
            return []
        path = []
        later = self._undecided[-1]
        position = later.best_position
        for state in reversed(self._undecided):
            position = int((state.path_costs + MOVEMENT_TIE_BREAK * later.cost_of_moving_to(position)).argmin())
            later = state
            if state.seconds <= seconds:
                path.append((state.seconds, self._framing.offsets[position]))
        for _ in path:
            self._undecided.popleft()
        return path[::-1]

    def _pan_to(self, offset: float, seconds: float) -> None:
        assert self._destination is not None
        pixels = offset - self._destination
        previous = self._pans[-1] if self._pans else None
        continues_previous = previous is not None and previous.pixels * pixels > 0
        if not continues_previous and abs(pixels) <= self._min_pan:
            return
        duration = self._easing * max(abs(pixels) / self._window_length, 1) ** 0.5  # A long pan takes longer.
        start = max(seconds - duration / 2, self._last_cropped)  # Frames that are already cropped cannot change.
        end = start + duration
        if previous:  # If one pan overtook another, the window could leave the frame.
            start, end = max(start, previous.start), max(end, previous.end)
        self._pans.append(_Pan(start, end, pixels))
        self._destination = offset


def _cheapest_arrivals(path_costs: np.ndarray, move_costs: np.ndarray) -> np.ndarray:
    """For each position i, return the minimum over j of path_costs[j] + |move_costs[i] - move_costs[j]|.

    This is a one-dimensional distance transform, so one pass in each direction replaces the search over all pairs.
    """
    from_lower = np.minimum.accumulate(path_costs - move_costs) + move_costs
    from_higher = np.minimum.accumulate((path_costs + move_costs)[::-1])[::-1] - move_costs
    return np.minimum(from_lower, from_higher)
