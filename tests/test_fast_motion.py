"""A fast pan is no cut, and a cut between dark scenes is one."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from runtime.scenes import is_cut
from runtime.video.cuts import with_cuts_confirmed
from runtime.video.picture import Picture
from runtime.video.stages import Mapped
from runtime.video.stills.sequences import is_sequence

from .helpers import noise, write_image


def scene(seed, shift=0):
    return cv2.resize(noise(9, 18, seed=seed), (576, 288), interpolation=cv2.INTER_CUBIC)[:, shift : shift + 288]


@pytest.mark.parametrize("darkness", [1, 9])
@pytest.mark.parametrize(("seed", "expected"), [(0, False), (1, True)], ids=["pan", "cut"])
def test_with_the_subject_in_its_place_a_cut_is_kept_and_a_pan_is_not(darkness, seed, expected):
    frames = [scene(0) // darkness, scene(seed, 24) // darkness]
    assert is_cut(*frames)
    planar = [av.VideoFrame.from_ndarray(frame, "gbrp") for frame in frames]
    pictures = [Picture(frame, t, 1, Fraction(1, 25), Fraction(1)) for t, frame in enumerate(planar)]
    results = [Mapped(picture, np.ones((8, 8), np.float32), bool(t)) for t, picture in enumerate(pictures)]
    assert [mapped.after_cut for mapped in with_cuts_confirmed(results)] == [False, expected]


def test_the_frames_of_a_fast_pan_are_a_video_and_dark_photos_are_not(tmp_path):
    files = [tmp_path / f"{t}.png" for t in range(4)]
    for is_pan in (True, False):
        for t, path in enumerate(files):
            write_image(path, scene(0, 24 * t) if is_pan else scene(t) // 9)
        assert is_sequence(files) == is_pan
