import copy
import importlib.util
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runtime
from runtime import BackendError, Engine, InputError
from runtime.backends.pytorch import load_module
from runtime.backends.pytorch.fusion import conv_relu, fuse_convolutions
from runtime.clips import ClipSplitter
from runtime.images import resize

from .helpers import noise, python, reference
from .videos import seeded

KINDS = {
    "onnx": ({"motion": True, "max_batch": 2}, "model.onnx", 1e-4),
    "stream": ({"stream": True, "motion": True, "fp16": True}, "model.onnx", 1e-2),
    "torch": ({"backend": "torch", "motion": True, "max_batch": 2}, "model.pt2", 1e-4),
}


@pytest.fixture(scope="module", params=KINDS)
def any_engine(request, exported):
    options, name, tolerance = KINDS[request.param]
    library = "onnxruntime" if name == "model.onnx" else None  # OpenVINO may compute in bfloat16.
    with Engine(exported(**options) / name, "cpu", library=library) as engine:
        yield engine, tolerance


@pytest.fixture(scope="module")
def engine(exported):
    with Engine(exported(**KINDS["onnx"][0]) / "model.onnx", "cpu", threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def stream_engine(exported):
    with Engine(exported(**KINDS["stream"][0]) / "model.onnx", "cpu", threads=1, library="onnxruntime") as engine:
        yield engine


def test_the_public_api_is_small():
    assert runtime.__all__ == ["AccuracyError", "BackendError", "Engine", "InputError", "Live", "MamError"]


def test_any_batch_equals_pytorch(any_engine, small_ckpt):
    (engine, tolerance), clips = any_engine, noise(3, 4, 64, 64)
    np.testing.assert_allclose(engine(clips), reference(small_ckpt, clips), atol=tolerance)
    np.testing.assert_allclose(engine.motion(clips), reference(small_ckpt, clips, motion=True), atol=tolerance)
    assert (engine(clips[0]).shape, engine(clips[0]).dtype) == ((4, 64, 64), np.float32)
    assert engine(clips[:0]).shape == (0, 4, 64, 64)


def test_the_caller_owns_the_result_and_may_give_any_strides(any_engine):
    engine, clip = any_engine[0], noise(4, 64, 64)
    first = engine(clip[:, :, ::-1])
    saved = first.copy()
    engine(clip)
    np.testing.assert_array_equal(first, saved)
    np.testing.assert_array_equal(first, engine(list(clip[:, :, ::-1].copy())))


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 5, 7, 8, 9, 14])
def test_stream_splits_a_video_as_the_authors_do(engine, small_ckpt, length):
    frames = [noise(40 + t, 90 - t, seed=t) for t in range(length)]
    small = np.array([resize(frame, 64, 64) for frame in frames])
    expected = np.zeros((length, 64, 64), np.float32)
    for start in [*range(0, length - 3, 4), *([max(length - 4, 0)] if length % 4 else [])]:
        expected[start : start + 4] = reference(small_ckpt, small[None, start : start + 4])[0]
    for frame, result, want in zip(frames, engine.stream(iter(frames)), expected, strict=True):
        np.testing.assert_allclose(result, resize(want, *frame.shape[:2]), atol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 6])
def test_stream_engine_gives_motion_as_for_one_long_clip(stream_engine, small_ckpt, length):
    frames = noise(length, 64, 64)
    *maps, last = stream_engine.stream_motion(frames)
    assert not last.any()
    assert len(maps) == length - 1
    if maps:
        np.testing.assert_allclose(maps, reference(small_ckpt, frames[None], motion=True)[0], atol=1e-2)


@pytest.mark.parametrize("length", range(1, 12))
def test_clip_engine_gives_each_frame_the_motion_towards_its_successor(toy, length):
    frames = noise(length, 64, 64)
    with Engine(toy) as engine:
        saliency, motion = (np.array(list(stream(frames))) for stream in (engine.stream, engine.stream_motion))
    np.testing.assert_allclose(motion, np.abs(np.diff(saliency, axis=0, append=saliency[-1:])), atol=1e-6)


@seeded
@given(st.lists(st.integers(0, 14), max_size=6), st.booleans())
def test_every_frame_of_each_shot_is_kept_once_and_soon(lengths, for_pairs):
    splitter = ClipSplitter(for_pairs)
    for length in lengths:
        returned = [(t, clip) for t in range(length) for clip in splitter.push(t)]
        returned += [(length - 1, clip) for clip in splitter.flush()]
        kept = []
        for newest, clip in returned:
            first = clip.frames[0]
            assert clip.frames == [min(first + t, length - 1) for t in range(4)]
            assert clip.ends_shot == (clip.frames[-1] == length - 1)
            assert newest - first < 8
            if not for_pairs:  # Clips start at multiples of four, except that the last covers the final four frames.
                assert first == max(length - 4, 0) if clip.ends_shot else first % 4 == 0
            kept += clip.frames[: clip.kept] + (clip.frames[-1:] if for_pairs and clip.ends_shot else [])
        assert kept == list(range(length))


def test_a_stream_engines_map_is_one_frame_behind(stream_engine):
    taken = count()
    maps = stream_engine.stream(noise(8, 8, seed=next(taken)) for _ in count())
    assert len(list(islice(maps, 5))) == 5
    assert next(taken) == 6


def test_several_streams_share_an_engine(stream_engine):
    videos = [noise(5, 64, 64, seed=seed) for seed in range(3)]
    together = np.array(list(zip(*map(stream_engine.stream, videos), strict=True))).swapaxes(0, 1)
    np.testing.assert_array_equal(together, [list(stream_engine.stream(video)) for video in videos])


def test_a_camera_may_reuse_its_buffer(engine):
    frames, buffer = noise(6, 64, 64), np.empty((64, 64, 3), np.uint8)

    def camera():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    np.testing.assert_array_equal(list(engine.stream(camera())), list(engine.stream(frames)))


@pytest.mark.parametrize("library", [None, "onnxruntime"])
def test_5000_calls_from_threads_give_the_same_results_in_flat_memory(toy, library):
    clips, process = noise(4, 4, 64, 64), psutil.Process()
    with Engine(toy, "cpu", threads=1, library=library) as engine, ThreadPoolExecutor(4) as pool:
        expected = engine(clips)

        def calls(number):
            return all(pool.map(lambda i: np.array_equal(engine(clips[i % 4]), expected[i % 4]), range(number)))

        assert calls(200)
        warm = process.memory_info().rss
        assert all(calls(200) for _ in range(24))
        assert process.memory_info().rss - warm < 20e6


@pytest.mark.parametrize(
    "clip",
    [noise(4, 64, 64) / 255, noise(4, 60, 64), noise(3, 64, 64), noise(4, 64, 64).transpose(0, 3, 1, 2), "clip", None],
)
def test_a_wrong_clip_is_refused(engine, clip):
    with pytest.raises(InputError, match=r"Give uint8 RGB \(4, 64, 64, 3\)"):
        engine(clip)


@pytest.mark.parametrize("frame", [noise(8, 8) / 255, noise(8, 8)[..., 0], noise(0, 8), None])
def test_a_wrong_frame_is_refused(engine, frame):
    with pytest.raises(InputError, match="Give uint8 RGB"):
        list(engine.stream([frame]))


def test_a_closed_engine_says_so(toy):
    engine = Engine(toy)
    engine.close()
    engine.close()
    with pytest.raises(InputError, match="closed"):
        engine(noise(4, 64, 64))


def test_motion_needs_an_export_with_it(exported):
    with Engine(exported(size=32) / "model.onnx") as engine, pytest.raises(InputError, match="--motion"):
        engine.motion(noise(4, 32, 32))


@pytest.mark.parametrize(("device", "error"), [("cuda:99", BackendError), ("gpu", InputError)])
def test_a_device_that_is_not_available_is_an_error(toy, device, error):
    with pytest.raises(error):
        Engine(toy, device)


@pytest.mark.parametrize(("setting", "calls"), [("1", 1), ("0", 0)])
def test_telemetry_is_turned_off_even_if_onnx_runtime_was_loaded_first(toy, monkeypatch, setting, calls):
    made = []
    monkeypatch.setattr("onnxruntime.disable_telemetry_events", lambda: made.append(True))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    Engine(toy, "cpu", library="onnxruntime").close()
    assert len(made) == calls


def test_pickling_says_what_to_do_instead(engine):
    for attempt in (pickle.dumps, copy.copy, copy.deepcopy):
        with pytest.raises(InputError, match="open one in each process"):
            attempt(engine)


FORKING = """
import os, signal, numpy
from runtime import Engine, MamError

path, library = sys.argv[1], None if sys.argv[2] == "default" else sys.argv[2]
engine, clip = Engine(path, "cpu", 2, library), numpy.zeros((4, 32, 32, 3), "uint8")
expected = engine(clip)
actions = {
    "exit": lambda: None,
    "close": engine.close,
    "use": lambda: numpy.allclose(engine(clip), expected, atol=1e-4),
    "open": lambda: numpy.allclose(Engine(path, "cpu", 2)(clip), expected, atol=1e-4),
    "open_the_same": lambda: numpy.allclose(Engine(path, "cpu", 2, library)(clip), expected, atol=1e-4),
}
for name, action in actions.items():
    if not os.fork():
        signal.alarm(60)
        try:
            print(name, action())
        except MamError as error:
            print(name, "fork" in str(error) and "refused")
        sys.exit()
    assert os.wait()[1] == 0, name
assert numpy.array_equal(engine(clip), expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("library", "outcome"), [("onnxruntime", "True"), ("openvino", "refused"), ("default", "True")]
)
def test_a_forked_child_works_or_is_refused_and_always_ends(exported, library, outcome):
    if library != "default" and not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    result = python(FORKING, exported(size=32) / "model.onnx", library)
    assert result.returncode == 0, result.stderr
    expected = {"exit": "None", "close": "None", "use": outcome, "open": "True", "open_the_same": outcome}
    assert dict(line.split() for line in result.stdout.splitlines()) == expected


def test_an_engine_that_was_running_at_the_fork_is_refused_and_closes(toy):
    engine = Engine(toy, "cpu", 1, "onnxruntime")
    busy = engine.session.use()
    busy.__enter__()
    engine.session.inherit()
    with pytest.raises(InputError, match="forked"):
        engine(noise(4, 64, 64))
    engine.close()
    busy.__exit__(None, None, None)


def test_the_torch_back_end_fuses_every_convolution_with_its_relu(exported):
    graph = fuse_convolutions(load_module(exported(backend="torch", fp16=True) / "model.pt2")).graph
    fused = [node for node in graph.nodes if node.target is conv_relu]
    assert (len(fused), sum(node.args[0] is not None for node in fused)) == (17 + 4 + 1 + 9, 8)


def test_the_runtime_can_be_vendored_and_loads_neither_torch_nor_cuda(toy, tmp_path):
    shutil.copytree(
        runtime.__path__[0], tmp_path / "app" / "vendored", ignore=shutil.ignore_patterns("video", "cli.py")
    )
    code = f"""
from app.vendored import Engine
assert not {{"cuda", "tensorrt_rtx", "onnxruntime", "cv2"}} & set(sys.modules)
import numpy
engine, clip = Engine({str(toy)!r}, "cpu"), numpy.zeros((4, 64, 64, 3), "uint8")
print(engine(clip).shape, engine.predict(clip[0], refine=True).shape)"""
    result = python(code, without=["torch", "runtime", "mamnet", "av", "PIL", "cyclopts", "rich"], cwd=tmp_path)
    assert result.stdout == "(4, 64, 64) (64, 64)\n", result.stderr
