"""Streams of GPU frames, on the fake driver. The resizes are the real ones, on PyTorch's CPU kernels."""

import numpy as np
import pytest

from runtime import InputError
from runtime.cuda.array import DeviceArray
from runtime.images import resize
from runtime.live import HostResizer, resizer_for
from runtime.spec import Spec
from runtime.views import Region

from .fake_gpu import GpuArray, fake_driver, on_cpu, on_fake, resize_on_the_cpu, to_host
from .helpers import ball, noise

CLIP, STREAM = Spec(32, max_batch=2, motion=True), Spec(32, motion=True, state_size=32 * 32)
LAYOUTS = {
    "pitched rows": lambda frame: frame[:, :-7, :3],
    "BGRA, reversed": lambda frame: frame[..., 2::-1],
    "upside down": lambda frame: frame[::-1, :, :3],
    "planar": lambda frame: frame.reshape(4, *frame.shape[:2])[:3].transpose(1, 2, 0),
}


@pytest.fixture
def fake(request, monkeypatch):
    for fake in fake_driver(request, monkeypatch):
        resize_on_the_cpu(fake, monkeypatch)
        yield fake


@pytest.mark.parametrize("shape", [(1, 1), (2, 700), (121, 161), (288, 288), (576, 576), (1080, 1920), (9, 8192)])
def test_both_resizes_match_opencv(fake, shape):
    frame = noise(*shape)
    with on_fake(fake, CLIP) as engine:
        memory = engine.backend.memory
        view = resizer_for(memory).view(GpuArray(fake, frame))
        pixels = resizer_for(memory).to_network(view, Region.whole(shape), 288)
        assert view.shape == shape
        assert np.abs(to_host(pixels).astype(int) - resize(frame, 288, 288)).max() <= 1
        small = memory.empty((288, 288))
        values = noise(288, 288)[..., 0] / np.float32(255)
        to_host(small, copy=False)[:] = values
        np.testing.assert_allclose(
            to_host(resizer_for(memory).to_frame(small, Region.whole(shape), shape)), resize(values, *shape), atol=1e-4
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_frame_may_have_any_strides(fake, layout):
    bgra = np.random.default_rng(0).integers(0, 256, (50, 71, 4), np.uint8)
    with on_fake(fake, CLIP) as engine:
        resizer = resizer_for(engine.backend.memory)
        view = resizer.view(GpuArray(fake, bgra, LAYOUTS[layout]))
        pixels = resizer.to_network(view, Region.whole(view.shape), 32)
        assert np.abs(to_host(pixels).astype(int) - resize(LAYOUTS[layout](bgra), 32, 32)).max() <= 1


@pytest.mark.parametrize("fake", range(2), indirect=True)
@pytest.mark.parametrize("call", ["stream", "stream_motion"])
@pytest.mark.parametrize("spec", [CLIP, STREAM])
def test_gpu_frames_give_gpu_maps_and_only_a_sample_of_each_is_downloaded(fake, spec, call):
    frames = [noise(40 + t, 90 - t, seed=t) for t in range(19)]
    with on_fake(fake, spec) as engine:
        maps = list(getattr(engine, call)(GpuArray(fake, frame) for frame in frames))
    assert fake.host_bytes <= 19 * 128 * 128 * 3 + 20 * 4 * spec.outputs["check"].shape[1]
    for result, expected in zip(maps, getattr(on_cpu(spec), call)(frames), strict=True):
        assert isinstance(result, DeviceArray)
        np.testing.assert_allclose(to_host(result), expected, atol=2.01 / 255)


def test_a_decoder_may_reuse_its_surface(fake):
    frames, surface = noise(9, 32, 32), GpuArray(fake, noise(32, 32))

    def decoder():
        for frame in frames:
            fake.queue(1, lambda frame=frame: np.copyto(surface.values, frame))
            yield surface

    with on_fake(fake, CLIP) as engine:
        np.testing.assert_array_equal([*map(to_host, engine.stream(decoder()))], [*on_cpu(CLIP).stream(frames)])


@pytest.mark.parametrize("spec", [CLIP, STREAM])
def test_a_long_stream_stops_allocating(fake, spec):
    frame = GpuArray(fake, noise(48, 64))
    with on_fake(fake, spec) as engine:
        allocations = [fake.allocations for _ in engine.stream([frame] * 96)]
    assert allocations[40] == allocations[-1]


def test_wrong_gpu_frames_are_refused(fake):
    good = GpuArray(fake, noise(8, 8))
    with on_fake(fake, CLIP) as engine:
        for wrong in (noise(8, 8) / 255, noise(8, 8).transpose(2, 0, 1), noise(8, 8)[..., 0], noise(0, 8)):
            with pytest.raises(InputError, match="Give uint8 RGB"):
                list(engine.stream([good, GpuArray(fake, wrong)]))
        for mixed in ([good, noise(8, 8)], [noise(8, 8), good]):
            with pytest.raises(InputError, match="others in host memory"):
                list(engine.stream(mixed))
    with pytest.raises(InputError, match="engine on the CPU"):
        list(on_cpu(CLIP).stream([good]))


def test_refinement_refuses_gpu_frames_and_continues_with_host_frames(fake):
    frames = [ball(t)[0] for t in range(22)]
    with on_fake(fake, CLIP) as engine:
        live = engine.live(refine=True)
        with pytest.raises(InputError, match="Refinement takes frames in host memory"):
            live.push(GpuArray(fake, frames[0]))
        maps = [*(result for frame in frames for result in live.push(frame)), *live.flush()]
    np.testing.assert_array_equal(maps, list(on_cpu(CLIP).stream(frames, refine=True)))


@pytest.mark.parametrize("spec", [CLIP, STREAM])
def test_gpu_frames_may_be_pushed_and_a_photo_predicted(fake, spec):
    frames = noise(9, 32, 32)
    with on_fake(fake, spec) as engine:
        live = engine.live()
        maps = [*(result for frame in frames for result in live.push(GpuArray(fake, frame))), *live.flush()]
        photo = engine.predict(GpuArray(fake, frames[0]))
    np.testing.assert_array_equal([*map(to_host, maps)], [*on_cpu(spec).stream(frames)])
    np.testing.assert_array_equal(to_host(photo), on_cpu(spec).predict(frames[0]))


def test_the_next_run_is_queued_before_a_push_waits_for_the_one_before(fake):
    with on_fake(fake, Spec(32)) as engine:
        counts = [
            [len(live.push(frame)) for frame in noise(12, 8, 8)] for live in (engine.live(), on_cpu(Spec(32)).live())
        ]
    assert [np.flatnonzero(each).tolist() for each in counts] == [[11], [7, 11]]


def test_closing_under_a_paused_stream_of_gpu_frames_is_safe(fake):
    engine = on_fake(fake, CLIP)
    maps = engine.stream([GpuArray(fake, noise(8, 8))] * 40)
    first = next(maps)
    engine.close()
    assert to_host(first).any()
    with pytest.raises(InputError, match="closed"):
        next(maps)


@pytest.mark.parametrize("seed", range(10))
def test_a_resized_host_map_never_exceeds_one(seed):
    rng = np.random.default_rng(seed)
    saturated = np.minimum(rng.random((64, 64), np.float32) * 9, 1)
    shape = tuple(rng.integers(1, 900, 2))
    result = HostResizer().to_frame(saturated, Region.whole(shape), shape)
    assert result.max() <= 1
    np.testing.assert_allclose(result, resize(saturated, *shape), atol=1e-6)
