"""The CUDA plumbing's logic, on a fake driver. test_gpu.py runs it on a real one."""

import ctypes
import gc
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from runtime import AccuracyError, Engine, InputError
from runtime.backends.cpu import CpuRunner
from runtime.cuda import driver, pool, runner
from runtime.cuda.array import DeviceArray
from runtime.cuda.driver import Device, has_gpu
from runtime.cuda.runner import CudaRunner
from runtime.spec import Spec

from .helpers import noise

fake_cuda = pytest.importorskip("tests.fake_cuda")
pytestmark = pytest.mark.skipif(has_gpu(), reason="the fake driver's addresses must not reach a real one")

CLIP, STREAM = Spec(32, max_batch=2), Spec(32, state_size=32 * 32)


def compute(inputs):
    if "clips" in inputs:
        maps = inputs["clips"][..., 0] / np.float32(255)
        return {"saliency": maps, "check": np.where(maps.max(-1) > 0, 0, np.nan).reshape(len(maps), -1)}
    state = inputs["frame"][..., 0].reshape(1, -1) / np.float32(255)
    maps = (inputs["before"] + 2 * inputs["current"] + 4 * state).reshape(1, 1, 32, 32) / 7
    return {"saliency": maps, "check": np.zeros((1, 32)), "next": state}


def view(address, shape, dtype):
    return np.frombuffer(
        (ctypes.c_byte * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(address), dtype
    ).reshape(shape)


@pytest.fixture(params=range(3))
def fake(request, monkeypatch):
    fake = fake_cuda.FakeDriver(request.param)
    for module in (driver, pool):
        monkeypatch.setattr(module, "bindings", lambda: fake)
    monkeypatch.setattr(runner, "borrow", lambda array, device, stream: array)
    yield fake
    gc.collect()
    assert (fake.live, fake.contexts) == ({}, 0)


def on_fake(fake, spec):
    class Program:
        library = "fake"

        def __init__(self, pool, stream):
            self.spec, self.pool, self.stream = spec, pool, stream

        def prepare(self, batch, addresses):
            def kernel():
                arrays = {n: view(addresses[n], t.at(batch), t.dtype) for n, t in (spec.inputs | spec.outputs).items()}
                for name, value in compute(arrays).items():
                    arrays[name][:] = value

            return self.pool.graph(self.stream, lambda: fake.queue(self.stream, kernel))

    return Engine(CudaRunner(Device(0), Program))


def on_cpu(spec):
    return Engine(CpuRunner(spec, "", compute))


@pytest.mark.parametrize("spec", [CLIP, STREAM])
def test_overlapped_runs_give_the_cpus_results(fake, spec):
    clips, videos = noise(7, 4, 32, 32), [noise(23, 32, 32, seed=seed) for seed in range(4)]
    with on_fake(fake, spec) as engine:
        np.testing.assert_array_equal(engine(clips), on_cpu(spec)(clips))
        # More paused streams than slots.
        together = np.array(list(zip(*map(engine.stream, videos), strict=True))).swapaxes(0, 1)
        np.testing.assert_array_equal(together, [list(on_cpu(spec).stream(video)) for video in videos])
    assert fake.replays


def test_threads_share_an_engine_and_allocate_nothing(fake):
    clips = noise(40, 4, 32, 32)
    with on_fake(fake, CLIP) as engine, ThreadPoolExecutor(6) as threads:
        engine(clips[0])
        before = set(fake.live)
        np.testing.assert_array_equal(list(threads.map(engine, clips)), on_cpu(CLIP)(clips))
        assert set(fake.live) == before


@pytest.mark.parametrize("spec", [CLIP, STREAM])
def test_gpu_arrays_stay_off_the_host_and_outlive_the_engine(fake, spec):
    clips = noise(3, 4, 32, 32)
    with on_fake(fake, spec) as engine:
        maps = engine(DeviceArray(clips.ctypes.data, clips.shape, clips.dtype, Device(0)))
    assert fake.host_bytes <= 3 * 5 * 32 * 4  # The check values alone.
    interface = maps.__cuda_array_interface__
    np.testing.assert_array_equal(
        view(interface["data"][0], interface["shape"], interface["typestr"]), on_cpu(spec)(clips)
    )


def test_a_result_that_is_not_finite_is_an_error_and_the_engine_goes_on(fake):
    with on_fake(fake, CLIP) as engine:
        with pytest.raises(AccuracyError, match="not finite"):
            engine(np.zeros((5, 4, 32, 32, 3), np.uint8))
        assert engine(noise(4, 32, 32)).any()


def test_closing_under_a_paused_stream_is_safe(fake):
    engine = on_fake(fake, CLIP)
    maps = engine.stream(noise(60, 32, 32))
    next(maps)
    engine.close()
    assert not fake.live
    with pytest.raises(InputError, match="closed"):
        list(maps)


def test_a_failed_load_frees_what_it_took(fake):
    def load(pool, stream):
        pool.memory(100)
        raise InputError("bad")

    with pytest.raises(InputError, match="bad"):
        CudaRunner(Device(0), load)
    assert not fake.live
