"""Every GPU back end on a real GPU. A back end whose library is missing is skipped."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from runtime import Engine, InputError
from runtime.cuda.driver import Device

from .golden import seeded
from .helpers import golden, kept, noise, reference

pytestmark = pytest.mark.gpu

FILES = {"torch": "model.pt2", "onnx": "model.onnx", "tensorrt": "model.plan"}


@pytest.fixture(params=FILES)
def engine_file(request, exported):
    backend = request.param
    if backend != "torch":
        providers = pytest.importorskip("onnxruntime").get_available_providers()
        if backend == "onnx" and "CUDAExecutionProvider" not in providers:
            pytest.skip("needs onnxruntime-gpu")
    return lambda **options: exported(backend=backend, **options) / FILES[backend]


@pytest.fixture
def small(engine_file):
    return engine_file(motion=True, max_batch=2)


@pytest.mark.parametrize("fp16", [False, True])
def test_golden_arrays(engine_file, golden_ckpt, fp16):
    with Engine(engine_file(ckpt=golden_ckpt(1), size=288, fp16=fp16), "cuda") as engine:
        error = np.abs(kept(engine(seeded.clip(1))) - golden(1)["saliency"])
    assert error.mean() <= 1e-3 if fp16 else error.max() <= 1e-4


def test_stream_engine(engine_file, small_ckpt):
    frames = noise(9, 64, 64)
    with Engine(engine_file(stream=True), "cuda") as engine:
        np.testing.assert_allclose(list(engine.stream(frames)), reference(small_ckpt, frames[None])[0], atol=1e-4)


def test_many_threads_on_two_engines(small, small_ckpt):
    clips = noise(5, 4, 64, 64)
    expected = reference(small_ckpt, clips)
    with Engine(small, "cuda") as first, Engine(small, "cuda") as second, ThreadPoolExecutor(8) as pool:
        for i, maps in enumerate(pool.map(lambda i: (first, second)[i % 2](clips[i % 5 :]), range(400))):
            np.testing.assert_allclose(maps, expected[i % 5 :], atol=1e-4)


def test_torch_tensors_on_their_own_stream(small):
    clips = noise(3, 4, 64, 64)
    with Engine(small, "cuda") as engine, torch.cuda.stream(torch.cuda.Stream()):
        source = torch.from_numpy(clips).cuda()
        late = torch.zeros_like(source)
        torch.cuda._sleep(200_000_000)  # An engine that does not wait for this stream reads zeros.
        maps = torch.from_dlpack(engine(late.copy_(source)))
        np.testing.assert_allclose(maps.cpu(), engine(clips), atol=1e-6)
        for wrong in (source.float(), source.transpose(2, 3)):
            with pytest.raises(InputError):
                engine(wrong)


def test_cupy_arrays_on_their_own_stream(small):
    cupy, clips = pytest.importorskip("cupy"), noise(3, 4, 64, 64)
    with Engine(small, "cuda") as engine, cupy.cuda.Stream(non_blocking=True):
        np.testing.assert_allclose(cupy.asarray(engine(cupy.asarray(clips))).get(), engine(clips), atol=1e-6)


def test_memory_is_flat_over_10000_calls_and_100_opens(small):
    gpu, clip = Device(0), noise(4, 64, 64)
    resident = torch.from_numpy(clip).cuda()

    def session(calls):
        with Engine(small, "cuda") as engine:
            for index in range(calls):
                engine(resident if index % 2 else clip)
            return gpu.free_bytes()

    session(10)
    free = session(10)
    assert free - session(10_000) < 16e6
    assert free - [session(2) for _ in range(100)][-1] < 64e6
