"""Every GPU back end on a real GPU. A back end whose library is missing is skipped."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mamnet import checkpoint
from runtime import Engine, InputError
from runtime.backends.opening import open_backend
from runtime.backends.tensorrt.libraries import installed, library
from runtime.cuda.driver import Device
from runtime.cuda.memory import RECLAIM_BLOCKS
from runtime.images import resize
from runtime.live import resizer_for
from runtime.views import Region

from .golden import seeded
from .helpers import ball, golden, kept, noise, reference

pytestmark = pytest.mark.gpu

FILES = {"torch": "model.pt2", "onnx": "model.onnx", "tensorrt": "model.plan"}
WITHOUT_NVENC = (80, 90, 100, 103)  # The compute capabilities of the A100, H100, B200 and B300, which only decode.
JETSONS = (72, 87, 110)  # FFmpeg cannot reach their codecs through NVENC and NVDEC.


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


@pytest.fixture
def lite(request):
    """The checkpoint that `make gpu` names, which has the real weights if it could get them, or else a seeded one."""
    pytest.importorskip("timm")
    given = os.environ.get("MAM_TEST_LITE")
    return Path(given) if given else request.getfixturevalue("lite_ckpt")


@pytest.mark.parametrize("fp16", [False, True])
def test_lite_at_every_batch_size(engine_file, lite, fp16):
    clips = np.array([[ball(4 * seed + t, 288, 288, seed)[0] for t in range(4)] for seed in range(3)])
    saliency, motion = reference(lite, clips), reference(lite, clips, motion=True)
    with Engine(engine_file(ckpt=lite, size=288, fp16=fp16, motion=True, max_batch=3), "cuda") as engine:
        for batch in (3, 1, 2):
            for run, expected in ((engine, saliency), (engine.motion, motion)):
                error = np.abs(run(clips[-batch:]) - expected[-batch:])
                assert (error.mean() if fp16 else error.max()) <= 1e-3


def test_lites_stream_engine(engine_file, lite):
    frames = np.array([ball(t, 288, 288)[0] for t in range(9)])
    with torch.no_grad():
        expected = checkpoint.load(lite).streamed()(torch.from_numpy(frames)[None])[0].numpy()
    with Engine(engine_file(ckpt=lite, size=288, fp16=True, stream=True), "cuda") as engine:
        assert np.abs(list(engine.stream(frames)) - expected).mean() <= 1e-3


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

    session(100)
    free = session(100)
    assert free - session(10_000) < 16e6
    assert free - [session(2) for _ in range(100)][-1] < 64e6


def to_host(on_gpu):
    return torch.from_dlpack(on_gpu).cpu().numpy()


def test_every_batch_size_is_right_and_the_graphs_are_recorded(engine_file, small_ckpt, caplog):
    clips = noise(4, 4, 64, 64)
    expected = reference(small_ckpt, clips)
    with Engine(engine_file(max_batch=4), "cuda") as engine:
        for batch in (4, 1, 3, 2, 1, 4):
            np.testing.assert_allclose(engine(clips[-batch:]), expected[-batch:], atol=1e-4)
    assert "No CUDA graph" not in caplog.text


def test_engines_open_and_close_while_another_runs(small, small_ckpt, caplog):
    clips = noise(2, 4, 64, 64)
    expected, resident = reference(small_ckpt, clips), torch.from_numpy(clips).cuda()

    def open_another():
        with Engine(small, "cuda") as other:
            return other(clips)

    with Engine(small, "cuda") as engine, ThreadPoolExecutor(2) as pool:
        opening = [pool.submit(open_another) for _ in range(4)]
        while not all(future.done() for future in opening):
            engine(resident)
            np.testing.assert_allclose(engine(clips), expected, atol=1e-4)
    np.testing.assert_allclose([future.result() for future in opening], [expected] * 4, atol=1e-4)
    assert "No CUDA graph" not in caplog.text


def test_a_dropped_result_is_not_reused_while_the_callers_stream_has_yet_to_read_it(small):
    clips = noise(3 * RECLAIM_BLOCKS, 4, 64, 64)
    resident, slow, copies = torch.from_numpy(clips).cuda(), torch.cuda.Stream(), []
    with Engine(small, "cuda") as engine:
        for clip in resident:
            maps = torch.from_dlpack(engine(clip))
            with torch.cuda.stream(slow):
                torch.cuda._sleep(20_000_000)
                copies.append(maps.clone())
        slow.synchronize()
        np.testing.assert_allclose(torch.stack(copies).cpu(), engine(clips), atol=1e-4)


def test_dlpack_takes_the_arrays_own_device(small):
    with Engine(small, "cuda") as engine:
        maps = engine(torch.from_numpy(noise(4, 64, 64)).cuda())
    assert torch.from_dlpack(maps.__dlpack__(dl_device=(2, 0))).data_ptr() == maps.address


@pytest.mark.parametrize("shape", [(1, 1), (121, 161), (576, 576), (2160, 3840)])
def test_both_resizes_match_opencv(exported, shape):
    frame, values = noise(*shape), noise(288, 288)[..., 0] / np.float32(255)
    with Engine(exported(backend="torch", motion=True, max_batch=2) / "model.pt2", "cuda") as engine:
        memory = engine.backend.memory
        resizer, small = resizer_for(memory), memory.empty(values.shape)
        pixels = resizer.to_network(resizer.view(torch.from_numpy(frame).cuda()), Region.whole(shape), 288)
        assert np.abs(to_host(pixels).astype(int) - resize(frame, 288, 288)).max() <= 1
        torch.from_dlpack(small).copy_(torch.from_numpy(values))
        torch.cuda.synchronize()
        np.testing.assert_allclose(
            to_host(resizer.to_frame(small, Region.whole(shape), shape)), resize(values, *shape), atol=1e-4
        )


@pytest.mark.parametrize("stream_engine", [False, True])
def test_a_decoders_pitched_and_reused_surface_gives_gpu_maps(engine_file, stream_engine):
    frames = np.array([ball(t, 150, 100)[0] for t in range(11)])
    resident, surface = torch.from_numpy(frames).cuda(), torch.zeros(100, 512, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()

    def decoder():
        for frame in resident:
            torch.cuda._sleep(5_000_000)  # An engine that does not wait for this stream reads the frame before.
            yield surface[:, :450].unflatten(1, (150, 3)).copy_(frame)

    path = engine_file(stream=True) if stream_engine else engine_file(motion=True, max_batch=2)
    with Engine(path, "cuda") as engine, torch.cuda.stream(torch.cuda.Stream()):
        for call in [engine.stream] if stream_engine else [engine.stream, engine.stream_motion]:
            maps = [to_host(result) for result in call(decoder())]
            np.testing.assert_array_equal(maps, [to_host(result) for result in call(resident)])
            assert np.abs(np.subtract(maps, list(call(frames)))).mean() < 5e-3  # A pixel may round the other way.


def test_cupy_frames_with_reversed_channels(small):
    cupy, frames = pytest.importorskip("cupy"), noise(5, 64, 64)
    with Engine(small, "cuda") as engine:
        maps = [cupy.asarray(result).get() for result in engine.stream(cupy.asarray(frames)[..., ::-1])]
        np.testing.assert_allclose(maps, list(engine.stream(frames[..., ::-1])), atol=1e-6)


def test_a_long_stream_of_gpu_frames_stops_allocating(small):
    gpu, frame = Device(0), torch.from_numpy(noise(720, 1280)).cuda()
    with Engine(small, "cuda") as engine:
        free = [gpu.free_bytes() for _ in engine.stream([frame] * 400)]
    assert set(free[100:380]) == {free[100]}


def test_a_cut_in_a_gpu_clip_is_found_as_in_a_host_clip(small, small_ckpt):
    first, second = (np.array([ball(t, 64, 64, seed)[0] for t in range(2)]) for seed in (0, 1))
    clip = np.concatenate([first, 255 - second])
    expected = np.concatenate([reference(small_ckpt, shot[None])[0] for shot in (clip[:2], clip[2:])])
    backend = open_backend(small, "cuda", None)
    backend.spec = replace(backend.spec, share_deep=2)  # So that it looks for cuts.
    with Engine(backend) as engine:
        np.testing.assert_allclose(engine(clip), expected, atol=1e-4)
        resident = torch.from_numpy(clip).cuda()
        np.testing.assert_allclose(to_host(engine(resident)), expected, atol=1e-4)
        np.testing.assert_allclose([to_host(result) for result in engine.stream(resident)], expected, atol=1e-4)
        assert not to_host(engine.motion(resident))[1].any()


@pytest.mark.parametrize("module", installed())
def test_another_tools_plan_opens_beside_model_json(exported, small_ckpt, tmp_path, module):
    """Built as trtexec builds: with one profile, and without our metadata."""
    folder, clips = exported(motion=True, max_batch=2), noise(2, 4, 64, 64)
    trt, logger = library(module).trt, library(module).logger
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser, config = trt.OnnxParser(network, logger), builder.create_builder_config()
    assert parser.parse((folder / "model.onnx").read_bytes())
    profile = builder.create_optimization_profile()
    profile.set_shape("clips", clips[:1].shape, clips.shape, clips.shape)
    config.add_optimization_profile(profile)
    (tmp_path / "other.engine").write_bytes(builder.build_serialized_network(network, config))
    shutil.copy(folder / "model.json", tmp_path)
    with Engine(tmp_path / "other.engine") as engine:
        for batch in (clips, clips[1:]):
            assert np.abs(engine(batch) - reference(small_ckpt, batch)).mean() < 1e-3  # TF32 is on by default.


def test_a_video_goes_through_the_gpus_codecs(small, tmp_path, caplog):
    pytest.importorskip("av")
    architecture = Device(0).architecture
    if architecture in JETSONS:
        pytest.skip("FFmpeg cannot use a Jetson's codecs")
    from runtime.video.job import process
    from runtime.video.settings import Settings

    from .videos import balls, read_video, write_video

    video = write_video(tmp_path / "a.mp4", balls(20, width=320, height=240))
    with Engine(small, "cuda") as engine:
        assert process(video, tmp_path / "gpu.mp4", engine, Settings(hardware=True)) == 20
        fallbacks = [message for message in map(str.lower, caplog.messages) if "software" in message]
        assert process(video, tmp_path / "cpu.mp4", engine, Settings(hardware=False)) == 20
    has_nvenc = architecture not in WITHOUT_NVENC
    assert not [message for message in fallbacks if has_nvenc or "decod" in message or "nvdec" in message]
    # The software encoder writes its name into the stream.
    assert b"x264 - core" in (tmp_path / "cpu.mp4").read_bytes()
    assert (b"x264 - core" in (tmp_path / "gpu.mp4").read_bytes()) != has_nvenc
    assert np.abs(read_video(tmp_path / "gpu.mp4").astype(int) - read_video(tmp_path / "cpu.mp4")).mean() < 3
