"""A CUDA driver on host memory, to test the plumbing's ordering and clean-up. It says nothing about a real GPU.

Streams run only when something waits for them, in a random order that respects events, so a missing dependency
gives wrong results. Each call also goes to the real bindings, which check its arguments before they miss the driver.
"""

import ctypes
import random
import threading
from collections import deque
from contextlib import suppress
from itertools import count

from cuda.bindings import driver as real


class FakeDriver:
    def __init__(self, seed=0):
        self.random, self.lock, self.local = random.Random(seed), threading.RLock(), threading.local()
        self.handles, self.live = count(100), {}
        self.streams, self.events, self.recording = {1: deque()}, {}, {}
        self.contexts = self.host_bytes = self.replays = self.allocations = self.recordings = 0
        self.version, self.architecture = 13000, (8, 9)
        self.breaks_recordings = False

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)

        def call(*arguments):
            with suppress(RuntimeError):
                getattr(real, name)(*arguments)
            if not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtxPush")):
                assert getattr(self.local, "depth", 0), f"{name} without a current context"
            with self.lock:
                result = getattr(type(self), name[2:])(self, *arguments)
            if isinstance(result, real.CUresult):
                return (result,)
            return (real.CUresult.CUDA_SUCCESS, *(() if result is None else (result,)))

        return call

    def queue(self, stream, work, after=None):
        self.recording.get(stream, self.streams[stream]).append((work, after))

    def run_until(self, done):
        while not done():
            ready = [work for work in self.streams.values() if work and (work[0][1] is None or work[0][1])]
            assert ready, "deadlock"
            self.random.choice(ready).popleft()[0]()

    def make(self, content=None):
        self.live[handle := next(self.handles)] = content
        return handle

    def destroy(self, handle):
        del self.live[handle]

    def Init(self, flags): ...

    def DriverGetVersion(self):
        return self.version

    def DeviceGetAttribute(self, attribute, device):
        return self.architecture[attribute.name.endswith("MINOR")]

    def DeviceGetName(self, length, device):
        return b"Fake GPU\0"

    def DeviceGetCount(self):
        return 1

    def DeviceGet(self, index):
        return index

    def DevicePrimaryCtxRetain(self, device):
        self.contexts += 1
        return 7

    def DevicePrimaryCtxRelease(self, device):
        self.contexts -= 1

    def CtxPushCurrent(self, context):
        self.local.depth = getattr(self.local, "depth", 0) + 1

    def CtxPopCurrent(self):
        self.local.depth -= 1

    def CtxSynchronize(self):
        assert not self.recording, "a wait for the whole device broke a recording"
        self.run_until(lambda: not any(self.streams.values()))

    def ThreadExchangeStreamCaptureMode(self, mode):
        before, self.local.mode = getattr(self.local, "mode", real.CUstreamCaptureMode(0)), mode
        return before

    def MemAlloc(self, size, flags=0):
        self.allocations += 1
        block = ctypes.create_string_buffer(b"\xff" * size)
        self.live[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def MemFree(self, address):
        self.run_until(lambda: not any(self.streams.values()))
        self.destroy(address)

    def StreamCreate(self, flags):
        self.streams[handle := self.make()] = deque()
        return handle

    def EventCreate(self, flags):
        return self.make()

    def EventRecord(self, event, stream):
        self.events[event] = reached = []
        self.queue(stream, lambda: reached.append(True))

    def StreamWaitEvent(self, stream, event, flags):
        self.queue(stream, lambda: None, self.events[event])

    def EventSynchronize(self, event):
        reached = self.events[event]
        self.run_until(lambda: reached)

    def StreamSynchronize(self, stream):
        self.run_until(lambda: not self.streams[stream])

    def MemcpyDtoDAsync(self, target, source, size, stream):
        self.queue(stream, lambda: ctypes.memmove(target, source, size))

    def MemcpyHtoDAsync(self, target, source, size, stream):
        assert source in self.live or target in self.live
        self.host_bytes += size
        self.MemcpyDtoDAsync(target, source, size, stream)

    def Memcpy2DAsync(self, copy, stream):
        assert (copy.srcMemoryType.name, copy.dstMemoryType.name) == ("CU_MEMORYTYPE_DEVICE", "CU_MEMORYTYPE_HOST")
        self.host_bytes += copy.WidthInBytes * copy.Height
        for row in range(copy.Height):
            target, source = int(copy.dstHost) + row * copy.dstPitch, int(copy.srcDevice) + row * copy.srcPitch
            self.MemcpyDtoDAsync(target, source, copy.WidthInBytes, stream)

    def MemsetD8Async(self, target, value, size, stream):
        self.queue(stream, lambda: ctypes.memset(target, value, size))

    def StreamBeginCapture(self, stream, mode):
        assert not self.recording, "two recordings at once"
        self.recordings += 1
        self.recording[stream] = []

    def StreamEndCapture(self, stream):
        if stream not in self.recording:
            return real.CUresult.CUDA_ERROR_ILLEGAL_STATE
        work = self.recording.pop(stream)
        return real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED if self.breaks_recordings else self.make(work)

    def GraphInstantiate(self, graph, flags):
        return self.make(self.live[graph])

    def GraphLaunch(self, graph, stream):
        self.replays += 1
        self.streams[stream].extend(self.live[graph])

    MemHostAlloc, MemFreeHost, MemcpyDtoHAsync = MemAlloc, MemFree, MemcpyHtoDAsync
    StreamDestroy = EventDestroy = GraphDestroy = GraphExecDestroy = destroy
