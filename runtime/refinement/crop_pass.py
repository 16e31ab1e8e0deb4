"""Running the engine twice, so that objects get more of the network's resolution.

The coarse pass sees the whole frame and finds the objects. The crop pass sees only the region of interest around them.
If that region loses an object or cuts through one, the result for a larger region is used instead.

A clip engine takes four frames in each run, and a stream engine takes one. Each kind has its own class here.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from ..clips import CLIP_FRAMES, padded
from ..schedule import ClipQueue, Mapper, Scheduler
from ..views import FrameView, Region
from .regions import MAX_LOGIT, Crop, RegionLogits, expand, union
from .smoothing import optical_flow, warp

# Some engines compute deep features for only one frame of a clip, the key frame, which has this index. (It has nothing
# to do with a codec's key frames.) Such an engine finds only the objects that this frame shows.
KEY_FRAME = 1

# Choosing the region of interest.
MIN_PEAK_LOGIT = -5.0  # If the coarse pass has no logit above this, the frame has no object.
MIN_AREA = 0.01  # A speck below this fraction of the largest object's area is ignored.
MARGIN = 0.15  # The margin on each side, as a fraction of the objects' box. Lite was trained on such crops.
MIN_MARGIN = 0.015  # The margin is at least this fraction of the frame, as the coarse pass is no more exact.
MIN_SIDE = 48  # A region's sides have at least this many pixels, as the network recognises nothing in less.
SHRINK_RATE = 0.15  # The fraction of its spare room that the region gives up in each frame.
TINY_AREA = 0.02  # An object is tiny if its box is below this fraction of the frame.
PATIENCE = 32  # The region stays for this many frames on a tiny object that the coarse pass has lost.

# Verifying the crop pass. Distances are measured from the region's border, as fractions of its side.
CORE_DISTANCE = 0.12  # The objects that the region was chosen for reach further in than this.
FADE_DISTANCE = 0.04  # The logits fade to background over this distance, so that the border leaves no seam.
MAX_OUTSIDE = 0.1  # With a stream engine, the fraction of the objects' area that may lie outside the region.

# Detecting a new object outside the region, on thumbnails.
THUMBNAIL_SIDE = 64  # A square frame's thumbnail has this side. Other thumbnails have about the same area.
CHANGE_SIDE = 5  # The change is averaged over squares with this side.
# A change of more grey levels than this is a new object. In DAVIS train, 97% of pasted 100-pixel objects exceed it.
MIN_CHANGE = 40
_CHANGE_WEIGHTS = np.array([[1.0, 2, 2]])  # Chroma counts double, because it varies less than luma.


class RegionTracker:
    """Chooses the region of interest through one shot. It grows at once, to cut nothing off, and shrinks slowly."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._shape = shape
        self._size = np.array(shape[::-1])
        self._box: np.ndarray | None = None
        self._patience = 0

    def update(self, objects: np.ndarray | None, frames: int) -> Region:
        """Return the region for the next `frames` frames, in which the objects stay within the box `objects`."""
        if objects is None:
            self._patience -= frames
            if self._patience < 0:
                self._box = None
        else:
            extent = objects[2:] - objects[:2]
            self._patience = PATIENCE if extent.prod() < TINY_AREA * self._size.prod() else 0
            margin = np.maximum(MARGIN * extent, MIN_MARGIN * self._size)
            needed = expand(objects, np.maximum(margin, (MIN_SIDE - extent) / 2))
            self._box = needed + (union(needed, self._box) - needed) * (1 - SHRINK_RATE) ** frames
        return Region.whole(self._shape) if self._box is None else Region.covering(self._box, self._shape)


class StreamPasses:
    """The two passes for a stream engine. Both see every frame, as two streams side by side.

    A frame's region comes from the coarse pass on the previous frame, so the crop pass adds no delay.
    The methods do their work only while their results are iterated, so exhaust each result before the next call.
    """

    def __init__(self, schedule: Scheduler) -> None:
        self._size = schedule.session.spec.size
        self._coarse_pass: Mapper[Crop] = schedule.mapper()
        self._crop_pass: Mapper[Crop] = schedule.mapper()
        self._tracker: RegionTracker | None = None

    def push(self, view: FrameView) -> Iterator[RegionLogits]:
        whole = Crop.whole(view)
        for previous, saliency in self._coarse_pass.push(whole.pixels(self._size), whole):
            coarse = previous.patch(saliency)
            region = self._track(previous.view, coarse)
            for crop, crop_saliency in self._push_crop(Crop(view, region)):
                yield _crop_or_coarse(crop, crop_saliency, coarse)

    def end_shot(self) -> Iterator[RegionLogits]:
        for last, saliency in self._coarse_pass.flush():
            coarse = last.patch(saliency)
            self._track(last.view, coarse)
            for crop, crop_saliency in self._crop_pass.flush():
                yield _crop_or_coarse(crop, crop_saliency, coarse)
        self._tracker = None

    def flush(self) -> Iterator[RegionLogits]:
        return self.end_shot()

    def _track(self, view: FrameView, coarse: RegionLogits) -> Region:
        """Return the region for the frame after `view`."""
        if self._tracker:
            return self._tracker.update(_objects_box(coarse), 1)
        self._tracker = RegionTracker(view.shape)
        region = self._tracker.update(_objects_box(coarse), 1)
        # A shot's first frame had no region when it arrived, so it enters the crop pass only now.
        self._push_crop(Crop(view, region))
        return region

    def _push_crop(self, crop: Crop) -> list[tuple[Crop, np.ndarray]]:
        return list(self._crop_pass.push(crop.pixels(self._size), crop))


def _crop_or_coarse(crop: Crop, saliency: np.ndarray, coarse: RegionLogits) -> RegionLogits:
    """Fall back to the coarse result if the crop misses an object that has just entered, or fails verification."""
    solid = coarse.logits > 0
    inside = solid[crop.region.scaled(coarse.region.shape, solid.shape).slices]
    if inside.sum() < (1 - MAX_OUTSIDE) * solid.sum():
        return coarse
    return _verified_patch(crop, saliency) or coarse


class _CoarseResult(NamedTuple):
    """The box around the objects in a frame, and a thumbnail of the frame in which the engine could find objects."""

    box: np.ndarray | None
    thumbnail: np.ndarray


class ClipPasses:
    """The two passes for a clip engine, with the same methods as `StreamPasses`.

    The coarse pass sees only the first frame of each clip, four of them in one run, and the last frame of a shot. So it
    adds a quarter to the work. A clip's region covers the objects as they are at its start and at the next clip's. Only
    a clip in which something new appears outside that region gets an extra coarse pass.

    No region depends on a result of the crop pass, so that pass can run in batches of any size.
    """

    def __init__(self, schedule: Scheduler) -> None:
        self._schedule = schedule
        self._spec = schedule.session.spec
        self._queue = ClipQueue[list[Crop]](schedule)
        self._views: list[FrameView] = []  # The frames that await the crop pass, from the start of a clip.
        self._coarse: list[_CoarseResult] = []  # The results so far for the first frames of those clips.
        self._tracker: RegionTracker | None = None

    def push(self, view: FrameView) -> Iterator[RegionLogits]:
        self._views.append(view)
        first_frames = self._new_first_frames()
        if len(first_frames) == CLIP_FRAMES:
            self._run_coarse_pass(first_frames)
            yield from self._run_crop_pass()

    def end_shot(self) -> Iterator[RegionLogits]:
        # Each clip needs a coarse result for its end too. For a clip of one frame, that is the result for its start.
        if len(self._views) % CLIP_FRAMES == 1:
            self._run_coarse_pass(self._new_first_frames())
            self._coarse.append(self._coarse[-1])
        else:
            self._run_coarse_pass(self._new_first_frames() + self._views[-1:])
        yield from self._run_crop_pass()
        self._coarse = []
        self._tracker = None

    def flush(self) -> Iterator[RegionLogits]:
        yield from self.end_shot()
        yield from self._verify(self._queue.flush())

    def _new_first_frames(self) -> list[FrameView]:
        return self._views[len(self._coarse) * CLIP_FRAMES :: CLIP_FRAMES]

    def _run_coarse_pass(self, views: list[FrameView]) -> None:
        if not views:
            return
        if self._spec.has_key_frames:
            thumbnails = [_thumbnail(padded(views)[KEY_FRAME])] * len(views)
        else:
            thumbnails = [_thumbnail(view) for view in views]
        self._coarse += map(_CoarseResult, self._find_boxes(views), thumbnails)

    def _find_boxes(self, views: list[FrameView]) -> list[np.ndarray | None]:
        crops = [Crop.whole(view) for view in views]
        return [_objects_box(crop.patch(saliency)) for crop, saliency in zip(crops, self._run_now(crops), strict=False)]

    def _run_crop_pass(self) -> Iterator[RegionLogits]:
        while len(self._coarse) > 1:
            views = self._views[:CLIP_FRAMES]
            del self._views[:CLIP_FRAMES]
            start = self._coarse.pop(0)
            region = self._track(views, start, end=self._coarse[0])
            crops = [Crop(view, region) for view in views]
            yield from self._verify(self._queue.push(self._clip(crops), crops))

    def _track(self, views: list[FrameView], start: _CoarseResult, end: _CoarseResult) -> Region:
        """Return the region for one clip."""
        self._tracker = self._tracker or RegionTracker(views[0].shape)
        box = union(start.box, end.box)
        region = self._tracker.update(box, CLIP_FRAMES)
        unseen = [padded(views)[KEY_FRAME]] if self._spec.has_key_frames else views[1:]
        if any(_has_new_object(view, start.thumbnail, region) for view in unseen):
            return self._tracker.update(union(box, *self._find_boxes(views)), 0)
        return region

    def _verify(self, finished: Iterator[tuple[list[Crop], np.ndarray]]) -> Iterator[RegionLogits]:
        """Run a clip with a failed frame again: on a region twice the size, then on the whole, which never fails."""
        for crops, maps in finished:
            patches = list(map(_verified_patch, crops, maps))
            region, shape = crops[0].region, crops[0].view.shape
            doubled = expand(np.array(region), np.array(region.shape[::-1]) / 2)
            for fallback in (Region.covering(doubled, shape), Region.whole(shape)):
                if all(patches):
                    break
                larger = [Crop(crop.view, fallback) for crop in crops]
                retried = map(_verified_patch, larger, self._run_now(larger))
                patches = [patch or other for patch, other in zip(patches, retried, strict=True)]
            yield from filter(None, patches)

    def _clip(self, crops: list[Crop]) -> list[np.ndarray]:
        return padded([crop.pixels(self._spec.size) for crop in crops])

    def _run_now(self, crops: list[Crop]) -> np.ndarray:
        wait, maps = self._schedule.start([self._clip(crops)])
        wait()
        return np.asarray(maps)[0]


def _objects_box(patch: RegionLogits) -> np.ndarray | None:
    """Return a box around everything that may be an object. If no logit is positive, box the highest logits."""
    peak = float(patch.logits.max())
    if peak < MIN_PEAK_LOGIT:
        return None
    _, _, stats, _ = cv2.connectedComponentsWithStats((patch.logits > min(0, peak - 1)).view(np.uint8))
    objects = stats[1:]  # The first row is the background.
    areas = objects[:, cv2.CC_STAT_AREA]
    return union(*(patch.box_in_frame(*row[:4]) for row in objects[areas >= MIN_AREA * areas.max()]))


def _verified_patch(crop: Crop, saliency: np.ndarray) -> RegionLogits | None:
    """Return the crop pass's logits, faded out at the border, or None if the region has no object or cuts one."""
    patch = crop.patch(saliency)
    if crop.is_whole:
        return patch
    logits = patch.logits
    distance = _distance_from_border(patch, crop.view.shape)
    solid = logits > 0
    at_border = solid & (distance < FADE_DISTANCE / 2)
    if at_border.any():
        _, labels = cv2.connectedComponents(solid.view(np.uint8))
        cut_off = np.isin(labels, labels[at_border])
        if (cut_off & (distance > CORE_DISTANCE)).any():
            return None
        # These objects barely reach into the region, so it was not chosen for them. Remove them and their soft edges.
        logits = np.where(cv2.dilate(cut_off.view(np.uint8), np.ones((7, 7), np.uint8)), np.float32(-MAX_LOGIT), logits)
    logits = np.minimum(logits, (distance * (2 / FADE_DISTANCE) - 1) * MAX_LOGIT)
    return RegionLogits(patch.region, logits) if logits.max() > 0 else None


def _distance_from_border(patch: RegionLogits, shape: tuple[int, ...]) -> np.ndarray:
    """Each logit's distance from the region's nearest side, as a fraction of the region."""
    # Each flag is 1 if that side lies on the frame's border. Adding the flag puts the side too far away to count.
    left, top, right, bottom = np.equal(patch.region, Region.whole(shape)).tolist()
    y, x = (np.linspace(0, 1, count, dtype=np.float32) for count in patch.logits.shape)
    return np.minimum.outer(np.minimum(y + top, 1 - y + bottom), np.minimum(x + left, 1 - x + right))


def _thumbnail(view: FrameView) -> np.ndarray:
    shape = np.multiply(view.shape, THUMBNAIL_SIDE / np.sqrt(np.prod(view.shape)))
    height, width = shape.clip(THUMBNAIL_SIDE / 2, THUMBNAIL_SIDE * 2).astype(int).tolist()
    # Average 4x4 samples for each pixel. Reading the whole frame would be slow, and a single sample would be noisy.
    samples = view.luma_chroma(Region.whole(view.shape), (4 * height, 4 * width))
    return cv2.resize(samples, (width, height), interpolation=cv2.INTER_AREA)


def _has_new_object(view: FrameView, reference: np.ndarray, region: Region) -> bool:
    """Whether `view` differs from the `reference` thumbnail outside `region`, in a way that motion does not explain."""
    current = _thumbnail(view)
    change = cv2.transform(cv2.absdiff(current, warp(reference, optical_flow(current, reference))), _CHANGE_WEIGHTS)
    change[region.scaled(view.shape, change.shape).slices] = 0
    return bool(cv2.blur(change, (CHANGE_SIDE, CHANGE_SIDE), borderType=cv2.BORDER_CONSTANT).max() > MIN_CHANGE)
