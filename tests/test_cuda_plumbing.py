"""The CUDA plumbing's logic, on a fake driver. test_gpu.py runs it on a real one."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from runtime import AccuracyError, BackendError, InputError
from runtime.cuda import array, memory
from runtime.cuda.array import DeviceArray
from runtime.cuda.driver import Device, call
from runtime.cuda.graphs import record_or_enqueue
from runtime.cuda.runner import CudaRunner
from runtime.spec import Spec

from .fake_gpu import GpuArray, fake_driver, on_cpu, on_fake, to_host
from .helpers import noise

fake = pytest.fixture(fake_driver, params=range(3), name="fake")
CLIP, STREAM = Spec(32, max_batch=2), Spec(32, state_size=32 * 32)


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
        maps = engine(GpuArray(fake, clips))
    assert fake.host_bytes <= 3 * 5 * 32 * 4  # The check values alone.
    np.testing.assert_array_equal(to_host(maps), on_cpu(spec)(clips))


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
    def load(resources, stream):
        resources.memory(100)
        raise InputError("bad")

    with pytest.raises(InputError, match="bad"):
        CudaRunner(Device(0), load)
    assert not fake.live


@pytest.mark.parametrize("fake", [0], indirect=True)
@pytest.mark.parametrize("spec", [CLIP, STREAM])
def test_a_steady_series_of_gpu_calls_allocates_nothing(fake, spec):
    clip = GpuArray(fake, noise(4, 32, 32))
    with on_fake(fake, spec) as engine:
        for _ in range(2):
            before = fake.allocations
            for _ in range(memory.RECLAIM_BLOCKS + 2):
                engine(clip)
        assert fake.allocations == before


def test_a_dropped_result_is_not_reused_while_the_callers_kernel_has_yet_to_read_it(fake):
    clips, seen = noise(40, 4, 32, 32), []
    with on_fake(fake, CLIP) as engine, Device(0):
        stream, gate = call("cuStreamCreate", 1), []
        fake.queue(stream, lambda: None, after=gate)
        real_wait = type(fake).CtxSynchronize

        def wait_for_the_device(self):  # The caller's stream is so slow that only this sees it through.
            gate.append(True)
            real_wait(self)
            self.queue(stream, lambda: None, after=gate)
            gate.clear()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(fake), "CtxSynchronize", wait_for_the_device)
            for clip in clips:
                view = to_host(engine(GpuArray(fake, clip)), copy=False)
                fake.queue(stream, lambda view=view: seen.append(view.copy()))
        gate.append(True)
        call("cuStreamSynchronize", stream)
        call("cuStreamDestroy", stream)
    np.testing.assert_array_equal(seen, on_cpu(CLIP)(clips))


def test_spare_memory_of_other_sizes_is_given_up(fake, monkeypatch):
    monkeypatch.setattr(memory, "MAX_SPARE_BYTES", 1000)
    allocator = memory.Recycler(Device(0))
    for size in range(100, 200):
        allocator.take(size, for_caller=size % 2 == 0)
        assert len(fake.live) <= memory.RECLAIM_BLOCKS + 11
    allocator.close()


def test_graphs_are_recorded_at_opening_and_never_later(fake):
    spec, clips = Spec(32, max_batch=4), noise(4, 4, 32, 32)
    with on_fake(fake, spec) as engine:
        assert fake.recordings == 2
        for batch, replays in [(1, 1), (2, 0), (3, 0), (4, 1)]:
            before = fake.replays
            np.testing.assert_array_equal(engine(clips[:batch]), on_cpu(spec)(clips[:batch]))
            assert fake.replays - before == replays
    assert fake.recordings == 2


def test_engines_open_while_others_run_and_only_one_records_at_a_time(fake, monkeypatch):
    monkeypatch.setattr(memory, "RECLAIM_BLOCKS", 1)  # Every call waits for the whole device.
    clip = noise(4, 32, 32)

    def work(_):
        with on_fake(fake, CLIP, while_queueing=lambda: time.sleep(0.002)) as engine:
            return [to_host(engine(GpuArray(fake, clip))) for _ in range(4)][-1]

    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal(list(threads.map(work, range(8))), [on_cpu(CLIP)(clip)] * 8)


def test_our_calls_are_exempt_from_other_threads_recordings_and_leave_the_thread_as_it_was(fake):
    with Device(0):
        assert fake.local.mode.name.endswith("RELAXED")
    assert fake.local.mode.name.endswith("GLOBAL")


@pytest.mark.parametrize("fails_in", ["driver", "library"])
def test_a_failed_recording_leaves_a_plain_enqueue_and_a_warning(fake, caplog, fails_in):
    def refuse_recordings():
        if fails_in == "library" and fake.recording:
            raise RuntimeError("operation not permitted when stream is capturing")

    fake.breaks_recordings, clips = fails_in == "driver", noise(3, 4, 32, 32)
    with on_fake(fake, CLIP, refuse_recordings) as engine:
        np.testing.assert_array_equal(engine(clips), on_cpu(CLIP)(clips))
    assert (fake.replays, fake.recording) == (0, {})
    assert "No CUDA graph could be recorded" in caplog.text


def test_a_program_that_cannot_run_at_all_is_an_error_and_no_warning(fake, caplog):
    def broken():
        raise BackendError("no kernel")

    with Device(0), pytest.raises(BackendError, match="no kernel"):
        record_or_enqueue(1, broken, broken)
    assert not caplog.text


def test_dlpack_takes_the_arrays_own_device_and_refuses_another(fake, monkeypatch):
    views, values = pytest.importorskip("cuda.core.utils").StridedMemoryView, np.arange(6, dtype=np.float32)
    # cuda.core's own __dlpack__, over host memory, since it asks the real driver about a GPU address.
    in_place = SimpleNamespace(from_cuda_array_interface=lambda *_: views.from_dlpack(values, -1))
    monkeypatch.setattr(array, "_views", lambda: in_place)
    maps = DeviceArray(values.ctypes.data, values.shape, values.dtype, Device(0))
    capsule = maps.__dlpack__(stream=1, max_version=(1, 0), dl_device=(2, 0), copy=None)
    wrapper = SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0))
    np.testing.assert_array_equal(np.from_dlpack(wrapper), values)
    for other in [(1, 0), (2, 1)]:
        with pytest.raises(BufferError, match="on cuda:0"):
            maps.__dlpack__(dl_device=other)


def test_a_strided_clip_is_refused(fake):
    with on_fake(fake, CLIP) as engine, pytest.raises(InputError, match="not contiguous"):
        engine(GpuArray(fake, noise(4, 32, 64), lambda clip: clip[:, :, ::2]))
