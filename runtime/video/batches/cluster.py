"""Running a batch on a Ray cluster. Each actor keeps one engine open, on a fraction of a GPU or on some CPU cores."""

import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

from ...backends import gpu_index
from ...errors import BackendError, MamError, first_line, require
from ..threads import StopRequest
from .planning import Task
from .worker import Outcome, Worker, run_and_retry_busy

MAX_RETRIES = 3
STOP_SECONDS = 10  # After Ctrl-C, actors have this long to finish their recordings before they are killed.
DEFAULT_WORKERS_PER_GPU = 4
CORES_PER_GPU_WORKER = 2  # Decoding, refinement and compositing use the CPU even when the engine is on a GPU.

Node = dict[str, Any]  # This is an entry of `ray.nodes()`.
ActorOptions = dict[str, Any]  # These are keyword arguments for an actor class's `options()`.


def run_on_ray(worker: Worker, tasks: Sequence[Task], address: str, workers_per_gpu: int | None) -> Iterator[Outcome]:
    """Run the tasks on copies of `worker`. Every node must see the same paths.

    Ray restarts an actor that dies, and sends it the same task again.
    """
    with _connected(address) as ray:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        worker, placements = place_workers(worker, nodes, len(tasks), workers_per_gpu)
        # Each actor has a second thread, so that it can receive `stop` while it processes a task.
        actor_class = ray.remote(
            max_restarts=-1, max_task_retries=MAX_RETRIES, max_concurrency=2, scheduling_strategy="SPREAD"
        )(_Actor)
        actors = [actor_class.options(**options).remote(worker) for options in placements]
        try:
            yield from run_and_retry_busy(partial(_run_on_actors, ray, actors), tasks)
        finally:
            for actor in actors:
                ray.kill(actor)


@contextmanager
def private_ray() -> Iterator[ModuleType]:
    """Yield Ray, configured so that a cluster started in this block listens only on loopback and contacts nothing."""
    with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        ray = require("ray")
        # Even with the dashboard and usage statistics off, Ray's API server queries cloud metadata services to find
        # out where it is running. No option prevents that, and we do not need the server.
        with patch("ray._private.node.Node.start_api_server"):
            yield ray


@contextmanager
def _connected(address: str) -> Iterator[ModuleType]:
    """Yield Ray, connected to the cluster. A connection that the calling program already has is used and left open."""
    is_local = address == "local"
    with private_ray() if is_local else nullcontext(require("ray")) as ray:
        was_connected = ray.is_initialized()
        if not was_connected:
            options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if is_local else {}
            sigterm_handler = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(address, log_to_driver=False, logging_level="ERROR", **options)
            except (ConnectionError, ValueError) as error:
                raise BackendError(
                    f"There is no Ray cluster at {address} ({first_line(error)}). Check `ray status`."
                ) from error
            # Ray installs a SIGTERM handler that exits at once. The program's handler may have recordings to finish.
            if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)
    try:
        yield ray
    finally:
        if not was_connected:
            ray.shutdown()


def place_workers(
    worker: Worker, nodes: Sequence[Node], task_count: int, workers_per_gpu: int | None = None
) -> tuple[Worker, list[ActorOptions]]:
    """Return the worker as the nodes will run it, and the options of each actor. No more actors start than tasks."""
    device = worker.device
    if device is None and not workers_per_gpu and not any(_resource(node, "GPU") for node in nodes):
        device = "cpu"
    if device == "cpu":
        threads = worker.threads or 1
        worker = replace(worker, device="cpu", threads=threads)
        placements = [{"num_cpus": threads}] * sum(_resource(node, "CPU") // threads for node in nodes)
        if not placements:
            raise BackendError(f"No node of the Ray cluster has {threads} cores. Lower --threads.")
    elif device is None or device == "cuda":
        placements = _place_on_all_gpus(nodes, task_count, workers_per_gpu)
    else:
        placements = _place_on_numbered_gpu(nodes, device, workers_per_gpu)
    return worker, placements[:task_count]


def _place_on_all_gpus(nodes: Sequence[Node], task_count: int, workers_per_gpu: int | None) -> list[ActorOptions]:
    """Assign each actor an equal fraction of a GPU. Ray makes only that GPU visible to the actor."""
    gpu_nodes = [node for node in nodes if _resource(node, "GPU")]
    if not gpu_nodes:
        raise BackendError("No node of the Ray cluster has a GPU. Give --device cpu, without --workers-per-gpu.")
    gpu_count = sum(_resource(node, "GPU") for node in gpu_nodes)
    fewest_cores_per_gpu = min(_resource(node, "CPU") // _resource(node, "GPU") for node in gpu_nodes)
    limit = workers_per_gpu or _default_workers_per_gpu(fewest_cores_per_gpu)
    # Ray fills one GPU before it uses the next, so GPUs are split only as far as there are tasks to fill them all. The
    # fractions are all equal, because mixed ones could leave gaps into which the last actor never fits.
    per_gpu = max(1, min(limit, task_count // gpu_count))
    return [{"num_gpus": 1 / per_gpu, "num_cpus": 0}] * (per_gpu * gpu_count)


def _place_on_numbered_gpu(nodes: Sequence[Node], device: str, workers_per_gpu: int | None) -> list[ActorOptions]:
    """Place actors on each node that has `device`. Ray cannot reserve a GPU by its number, so they reserve none."""
    gpu_nodes = [node for node in nodes if _resource(node, "GPU") > gpu_index(device)]
    if not gpu_nodes:
        raise BackendError(f"No node of the Ray cluster has {device}. Change --device.")
    per_gpu = workers_per_gpu or _default_workers_per_gpu(min(_resource(node, "CPU") for node in gpu_nodes))
    on_node = require("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    all_gpus_visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    one_per_node = [
        {"num_cpus": 0, "runtime_env": all_gpus_visible, "scheduling_strategy": on_node(node["NodeID"], soft=False)}
        for node in gpu_nodes
    ]
    return one_per_node * per_gpu  # In this order, every node gets an actor before any gets a second.


def _default_workers_per_gpu(cores_per_gpu: int) -> int:
    return max(1, min(DEFAULT_WORKERS_PER_GPU, cores_per_gpu // CORES_PER_GPU_WORKER))


def _resource(node: Node, name: str) -> int:
    return int(node["Resources"].get(name, 0))


class _Actor:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._stop = StopRequest()

    def process(self, task: Task) -> Outcome | MamError | None:
        """Return the task's outcome, an error that ends the batch, or None if `stop` left the task unfinished."""
        try:
            return self._worker.process(task, stop=self._stop)
        except KeyboardInterrupt:
            return None
        except MamError as error:  # It is returned because Ray would add a traceback to the message of a raised error.
            return error

    def stop(self) -> None:
        self._stop.set()


def _run_on_actors(ray: ModuleType, actors: Sequence[Any], tasks: Sequence[Task]) -> Iterator[Outcome]:
    """Send the next task to each idle actor. After Ctrl-C, yield the outcomes of the recordings that were kept."""
    waiting, idle = deque(tasks), deque(actors)
    running: dict[Any, tuple[Any, Task]] = {}  # This maps each pending Ray result to its actor and its task.

    def collect(count: int, seconds: float) -> Iterator[Outcome]:
        for reference in ray.wait(list(running), num_returns=count, timeout=seconds)[0]:
            actor, task = running.pop(reference)
            idle.append(actor)
            try:
                result = ray.get(reference)
            except ray.exceptions.RayError as error:
                advice = "Run it without --ray to see why."
                result = Outcome(task, "failed", f"Its worker failed on every try ({first_line(error)}). {advice}")
            if isinstance(result, MamError):
                raise result
            if result:
                yield result

    try:
        while waiting or running:
            while waiting and idle:
                actor, task = idle.popleft(), waiting.popleft()
                running[actor.process.remote(task)] = actor, task
            yield from collect(1, seconds=1)
    except KeyboardInterrupt:
        for actor in actors:
            actor.stop.remote()
        if running:
            yield from collect(len(running), STOP_SECONDS)
        raise
