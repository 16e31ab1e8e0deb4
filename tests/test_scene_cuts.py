"""An engine with key frames gives each frame its own shot's map, through every call and for both kinds of array."""

from itertools import pairwise, product

import numpy as np
import pytest

from runtime.arrays import HostMemory
from runtime.scenes import is_cut
from runtime.spec import Spec

from .fake_gpu import GpuArray, fake_driver, on_cpu, on_fake, resize_on_the_cpu, to_host
from .helpers import ball, noise

SIZE = 96
SHARED, LITE = Spec(SIZE, 3, motion=True, share_deep=4), Spec(SIZE, 1, motion=True, network="lite")


def shot(number, length):
    frames = np.array([ball(t, SIZE, SIZE, seed=number)[0] for t in range(length)])
    return 255 - frames if number % 2 else frames


def shots_of(cuts):
    """A clip's shots, with a cut after each frame for which `cuts` is true."""
    ends = [0, *(np.flatnonzero(cuts) + 1), len(cuts) + 1]
    return [shot(number, end - start) for number, (start, end) in enumerate(pairwise(ends))]


def alone(spec, frames, call):
    """A shot's maps from a clip of its own, padded with its last frame. No motion leaves a shot."""
    maps = getattr(on_cpu(spec), call)(frames[np.minimum(np.arange(4), len(frames) - 1)])
    return maps[: len(frames)] if call == "__call__" else [*maps[: len(frames) - 1], np.zeros_like(maps[0])]


@pytest.fixture(params=["CPU", "GPU with host arrays", "GPU arrays"])
def place(request, monkeypatch):
    """How to open an engine, give it an array, and read its result."""
    if request.param == "CPU":
        yield on_cpu, np.asarray, np.asarray
        return
    for fake in fake_driver(None, monkeypatch):
        resize_on_the_cpu(fake, monkeypatch)
        on_gpu = (lambda values, fake=fake: GpuArray(fake, values), to_host)
        yield (
            lambda spec, fake=fake: on_fake(fake, spec),
            *(on_gpu if request.param == "GPU arrays" else [np.array] * 2),
        )


@pytest.mark.parametrize("call", ["__call__", "motion"])
@pytest.mark.parametrize("spec", [SHARED, LITE])
def test_every_pattern_of_cuts_in_a_clip(place, spec, call):
    (open_engine, give, read), patterns = place, list(product([False, True], repeat=3))
    clips = np.array([np.concatenate(shots_of(cuts)) for cuts in patterns])
    assert [tuple(is_cut(a, b) for a, b in pairwise(clip)) for clip in clips] == patterns
    expected = np.array([np.concatenate([alone(spec, s, call) for s in shots_of(cuts)]) for cuts in patterns])
    expected = expected[:, :3] if call == "motion" else expected
    with open_engine(spec) as engine:
        np.testing.assert_array_equal(read(getattr(engine, call)(give(clips))), expected)
        np.testing.assert_array_equal(read(getattr(engine, call)(give(clips[5]))), expected[5])
        assert getattr(engine, call)(give(clips[:0])).shape[0] == 0


@pytest.mark.parametrize("call", ["stream", "stream_motion"])
@pytest.mark.parametrize("spec", [SHARED, LITE])
def test_a_stream_is_its_shots_one_after_another(place, spec, call):
    open_engine, give, read = place
    shots = [shot(number, length) for number, length in enumerate([1, 6, 2, 1, 4, 5, 3])]
    expected = [result for frames in shots for result in getattr(on_cpu(spec), call)(frames)]
    with open_engine(spec) as engine:
        results = getattr(engine, call)(map(give, np.concatenate(shots)))
        np.testing.assert_array_equal([*map(read, results)], expected)


@pytest.mark.parametrize(
    ("spec", "cuts", "runs"),
    [(SHARED, [0, 0, 0], [3, 1]), (SHARED, [0, 1, 0], [3, 1, 2]), (Spec(SIZE, 3), [1, 1, 1], [3, 1])],
)
def test_only_a_cut_in_an_engine_with_key_frames_costs_a_run(spec, cuts, runs):
    clips, made = np.array([shot(0, 4), np.concatenate(shots_of(cuts)), shot(1, 4), shot(2, 4)]), []
    on_cpu(spec, made)(clips)
    assert made == runs


def test_of_gpu_clips_only_32_rows_a_frame_come_to_the_host(monkeypatch):
    spec = Spec(288, share_deep=2)
    for fake in fake_driver(None, monkeypatch):
        with on_fake(fake, spec) as engine:
            engine(GpuArray(fake, np.full((4, 288, 288, 3), 9, np.uint8)))
        assert fake.host_bytes == 4 * 32 * 288 * 3 + 4 * spec.outputs["check"].shape[1]
        del engine


@pytest.mark.parametrize("size", [32, 64, 288])
def test_the_same_rows_are_judged_on_the_gpu_as_on_the_host(monkeypatch, size):
    frames = noise(3, size, size)
    for fake in fake_driver(None, monkeypatch):
        with on_fake(fake, Spec(32)) as engine:
            memory = engine.backend.memory
            rows = memory.read_rows(memory.borrow(GpuArray(fake, frames)).as_contiguous(), 32)
        np.testing.assert_array_equal(rows, HostMemory().read_rows(frames, 32))
        del engine, memory
