"""Engines and arrays on the fake driver, around a small network in NumPy. They say nothing about a real GPU."""

import gc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from runtime import Engine
from runtime.backends.cpu import CpuRunner
from runtime.backends.pytorch import gpu_support
from runtime.cuda import array, driver, memory, resize, resources
from runtime.cuda.array import DeviceArray
from runtime.cuda.driver import Device, has_gpu
from runtime.cuda.runner import CudaRunner

DEFAULT_STREAM = 1


def fake_driver(request, monkeypatch):
    """The body of a fixture, whose parameter is the seed. At its end, nothing may be left on the device."""
    if has_gpu():
        pytest.skip("the fake driver's addresses must not reach a real one")
    fake = pytest.importorskip("tests.fake_cuda").FakeDriver(getattr(request, "param", 0))
    for module in (driver, resources, memory):
        monkeypatch.setattr(module, "bindings", lambda: fake)
    monkeypatch.setattr(array, "_views", lambda: SimpleNamespace(from_any_interface=lambda given, _: given.view()))
    yield fake
    if fake.live or fake.contexts:
        gc.collect()
    assert (fake.live, fake.contexts) == ({}, 0)


def resize_on_the_cpu(fake, monkeypatch):
    """The GPU's resizes run as they are, on CPU tensors over the fake driver's memory."""
    handle = 2
    fake.streams[handle] = type(fake.streams[DEFAULT_STREAM])()

    @contextmanager
    def after_its_earlier_work(_):
        fake.StreamSynchronize(handle)
        yield

    monkeypatch.setattr(gpu_support, "require_torch_cuda", lambda index: None)
    monkeypatch.setattr(resize, "_stream", lambda _: SimpleNamespace(cuda_stream=handle, synchronize=lambda: None))
    monkeypatch.setattr(resize, "_as_tensor", lambda given: torch.from_numpy(to_host(given, copy=False)))
    monkeypatch.setattr(torch.cuda, "stream", after_its_earlier_work)


class GpuArray:
    """Another library's array. The default stream has yet to fill it, so whatever does not wait reads zeros."""

    def __init__(self, fake, values, part=lambda whole: whole):
        whole = np.zeros_like(values)
        with fake.lock:
            fake.queue(DEFAULT_STREAM, lambda: np.copyto(whole, values))
        self.values = part(whole)

    def __dlpack_device__(self):
        return 2, 0

    def view(self):
        values = self.values
        strides = tuple(stride // values.itemsize for stride in values.strides)
        return SimpleNamespace(
            ptr=values.ctypes.data, shape=values.shape, strides=strides, dtype=values.dtype, device_id=0, owner=self
        )


def to_host(on_gpu, copy=True):
    view = np.asarray(SimpleNamespace(__array_interface__=on_gpu.__cuda_array_interface__))
    return view.copy() if copy else view


def compute(spec, inputs):
    """A map is its frame's red. With key frames, half of it is the key frame's instead."""
    if spec.stream:
        state = inputs["frame"][..., 0].reshape(1, -1) / np.float32(255)
        maps = (inputs["before"] + 2 * inputs["current"] + 4 * state).reshape(1, 1, spec.size, spec.size) / 7
        motion = np.abs(inputs["before"] - inputs["current"]).reshape(maps.shape)
        results = {"saliency": maps, "motion": motion, "next": state, "check": np.zeros(spec.outputs["check"].shape)}
    else:
        red = inputs["clips"][..., 0] / np.float32(255)
        maps = (red + red[:, 1:2]) / 2 if spec.has_key_frames else red
        check = np.zeros(spec.outputs["check"].at(len(red)))
        check[~red.any((1, 2, 3))] = np.nan
        results = {"saliency": maps, "motion": (maps[:, :-1] + maps[:, 1:]) / 2, "check": check}
    return {name: results[name] for name in spec.outputs}


def queue_network(fake, spec, stream, batch, addresses):
    def kernel():
        arrays = {
            name: to_host(DeviceArray(addresses[name], tensor.at(batch), np.dtype(tensor.dtype), None), copy=False)
            for name, tensor in (spec.inputs | spec.outputs).items()
        }
        for name, value in compute(spec, arrays).items():
            arrays[name][:] = value

    with fake.lock:
        fake.queue(stream, kernel)


def on_fake(fake, spec, while_queueing=lambda: None):
    class Program:
        library = "fake"

        def __init__(self, resources, stream):
            self.spec, self.resources, self.stream = spec, resources, stream

        def prepare(self, batch, addresses, record):
            def enqueue():
                while_queueing()
                queue_network(fake, spec, self.stream, batch, addresses)

            return self.resources.graph(self.stream, enqueue) if record else enqueue

    return Engine(CudaRunner(Device(0), Program))


def on_cpu(spec, runs=None):
    """`runs` collects the batch size of each run."""

    def run(inputs):
        if runs is not None:
            runs.append(len(inputs["clips"]))
        return compute(spec, inputs)

    return Engine(CpuRunner(spec, "", run))
