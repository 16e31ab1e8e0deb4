"""ONNX Runtime's CUDA provider, running on the buffers and the CUDA stream of a `CudaRunner`."""

import queue
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...cuda.graphs import Launch, record_or_enqueue
from ...cuda.resources import CudaResources
from ...errors import BackendError, UnavailableError, require
from ...spec import Spec
from .sessions import CUDA, REINSTALL_CUDNN, explained, library_name, new_session, session_options

BATCH_AXIS = "batch"  # This is the name of the dynamic axis in an exported file.
_FIRST_WITH_TENSOR_CORES = 70  # GPUs have tensor cores from compute capability 7.0 on.
_RUNS_TO_CAPTURE = 3  # ONNX Runtime allocates memory in up to two runs, and captures a CUDA graph in the next.


class RunThread:
    """One thread that makes calls on behalf of all other threads.

    Unlike a ThreadPoolExecutor, it keeps working after the application's main thread has ended.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="mam-onnxruntime", daemon=True).start()

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` on the thread, wait for it, and raise any exception that it raised."""
        done: Future[None] = Future()
        self._calls.put((function, done))
        try:
            done.result()
        finally:
            done.exception()  # Wait even after Ctrl-C, so that no buffer is reused or freed during the call.

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for function, done in iter(self._calls.get, None):
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)


class OnnxProgram:
    """The `Program` that runs an ONNX file with ONNX Runtime's CUDA provider.

    ONNX Runtime captures the CUDA graphs itself, because only it knows which host buffers a graph reads. Each graph has
    a separate session, in which the batch size is fixed and nothing else reuses those host buffers. The other batch
    sizes share one more session, which is created when it is first needed.
    """

    def __init__(self, path: Path, spec: Spec, resources: CudaResources, stream: int) -> None:
        ort = require("onnxruntime")
        self.spec, self.library = spec, library_name()
        self._gpu, self._stream = resources.device, stream
        # Read the file now, because it might be replaced before the last session is created.
        self._model = path.read_bytes()
        ort.preload_dlls()
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._shared_session: Any = None
        self._bindings: dict[int, tuple[Any, Any]] = {}  # It maps a batch size to its session and I/O binding.
        # A session replays its graph only on the thread that captured the graph, so all runs go through one thread.
        self._thread = RunThread()
        resources.callback(self._thread.stop)
        resources.callback(self._release)

    def _release(self) -> None:
        self._bindings.clear()
        self._shared_session, self._model = None, b""

    def prepare(self, batch: int, addresses: Mapping[str, int], record: bool) -> Launch:
        run = partial(self._run, batch)

        def with_graph() -> Launch:
            self._bind(self._new_session(graph_batch=batch), batch, addresses)
            try:
                for _ in range(_RUNS_TO_CAPTURE):
                    run()
            except BackendError:
                del self._bindings[batch]
                raise
            return run

        def without_graph() -> None:
            if batch not in self._bindings:
                self._shared_session = self._shared_session or self._new_session(graph_batch=None)
                self._bind(self._shared_session, batch, addresses)
            run()

        return record_or_enqueue(self._stream, with_graph, without_graph) if record else without_graph

    def _new_session(self, graph_batch: int | None) -> Any:
        options = session_options()
        options.intra_op_num_threads = 1
        # A CUDA graph needs every node on the GPU, and with dynamic shapes some nodes would run on the CPU.
        if graph_batch:
            options.add_free_dimension_override_by_name(BATCH_AXIS, graph_batch)
        settings = {
            "device_id": self._gpu.index,
            "user_compute_stream": self._stream,
            "use_tf32": 0,
            "enable_cuda_graph": int(bool(graph_batch)),
            # Tensor cores are fastest with channels last. Only FP16 uses tensor cores here, because TF32 is off.
            "prefer_nhwc": int(self.spec.precision == "fp16" and self._gpu.architecture >= _FIRST_WITH_TENSOR_CORES),
        }
        session = new_session(self._model, options, (CUDA, {name: str(value) for name, value in settings.items()}))
        if CUDA not in session.get_providers():
            raise UnavailableError(f"ONNX Runtime cannot load CUDA's libraries or cuDNN 9. {REINSTALL_CUDNN}")
        return session

    def _bind(self, session: Any, batch: int, addresses: Mapping[str, int]) -> None:
        with explained("load"):
            binding = session.io_binding()
            for tensors, bind in ((self.spec.inputs, binding.bind_input), (self.spec.outputs, binding.bind_output)):
                for name, tensor in tensors.items():
                    bind(name, "cuda", self._gpu.index, np.dtype(tensor.dtype).type, tensor.at(batch), addresses[name])
        self._bindings[batch] = session, binding

    def _run(self, batch: int) -> None:
        def run() -> None:
            session, binding = self._bindings[batch]
            with self._gpu, explained("run"):
                session.run_with_iobinding(binding, self._run_options)

        self._thread.call(run)
