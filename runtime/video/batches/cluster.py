"""Running a batch on a Ray cluster. Each actor keeps one engine open, on a share of a GPU or on some CPU cores."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

from ...backends import gpu_index
from ...errors import BackendError, MamError, first_line, require
from .planning import Task
from .worker import Outcome, Worker, run_and_retry_busy

MAX_RETRIES = 3
DEFAULT_WORKERS_PER_GPU = 4
CORES_PER_GPU_WORKER = 2  # Decoding, refinement and compositing use the CPU even when the engine is on a GPU.

Node = dict[str, Any]  # An entry of `ray.nodes()`.
ActorOptions = dict[str, Any]  # Keyword arguments for an actor class's `options()`.


def run_on_ray(worker: Worker, tasks: Sequence[Task], address: str, workers_per_gpu: int | None) -> Iterator[Outcome]:
    """Run the tasks on copies of `worker`. Every node must see the same paths.

    Ray restarts an actor that dies, and gives it its task again.
    """
    with _connected(address) as ray:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        worker, placements = place_workers(worker, nodes, len(tasks), workers_per_gpu)
        actor_class = ray.remote(max_restarts=-1, max_task_retries=MAX_RETRIES, scheduling_strategy="SPREAD")(_Actor)
        actors = [actor_class.options(**options).remote(worker) for options in placements]
        try:
            yield from run_and_retry_busy(partial(_run_on_pool, ray.util.ActorPool(actors)), tasks)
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
            try:
                ray.init(address, log_to_driver=False, logging_level="ERROR", **options)
            except (ConnectionError, ValueError) as error:
                raise BackendError(
                    f"There is no Ray cluster at {address} ({first_line(error)}). Check `ray status`."
                ) from error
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
    """Give each actor an equal fraction of a GPU. Ray makes only that GPU visible to the actor."""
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
    """Ray cannot reserve a GPU by its number, so these actors reserve none and can see all of their node's GPUs."""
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

    def process(self, task: Task) -> Outcome | MamError:
        try:
            return self._worker.process(task)
        except MamError as error:  # It is returned because Ray would add a traceback to the message of a raised error.
            return error


def _run_on_pool(pool: Any, tasks: Sequence[Task]) -> Iterator[Outcome]:
    unfinished = dict.fromkeys(tasks)
    reason = ""
    for task in tasks:
        pool.submit(lambda actor, task: actor.process.remote(task), task)
    while pool.has_next():
        try:
            outcome = pool.get_next_unordered()
        except require("ray").exceptions.RayError as error:  # It does not say which task failed.
            reason = first_line(error)
            continue
        if isinstance(outcome, MamError):
            raise outcome
        del unfinished[outcome.task]
        yield outcome
    for task in unfinished:
        yield Outcome(task, "failed", f"Its worker failed on every try ({reason}). Run it without --ray to see why.")
