"""Tasks on a Ray cluster: one long-lived engine for each GPU, or for each share of the CPUs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import ModuleType
from typing import Any
from unittest.mock import patch

from ...backends import gpu_index
from ...errors import BackendError, MamError, first_line, require
from ...spec import read_spec
from .naming import Task
from .worker import Outcome, Worker, in_two_rounds

RETRIES = 3


class _Remote:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def do(self, task: Task) -> Outcome | MamError:
        try:
            return self._worker.do(task)
        except MamError as error:  # Returned, because Ray would wrap a traceback around it.
            return error


@contextmanager
def private_ray() -> Iterator[ModuleType]:
    """Ray, set so that a cluster started in this block listens on the loopback address and contacts nothing."""
    with patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"):
        ray = require("ray")
        # With the dashboard and usage statistics off, the API server would still ask cloud metadata services
        # where it is running. No option stops that, and nothing here needs the server.
        with patch("ray._private.node.Node.start_api_server"):
            yield ray


def place_workers(worker: Worker, nodes: Sequence[dict[str, Any]]) -> tuple[Worker, list[dict[str, Any]]]:
    """The worker as the nodes will run it, and Ray's options for each actor."""
    gpus = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes}
    device = "cpu" if read_spec(worker.engine_path).cpu_only else worker.device
    device = device or ("cpu" if worker.library == "openvino" else None)
    places: list[dict[str, Any]]
    if device and device.startswith("cuda:"):
        # Ray cannot reserve a GPU by its number, so these actors reserve none, and are shown all of their node's.
        on_node = require("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        sees_all = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        needs = device
        places = [
            {"num_cpus": 0, "runtime_env": sees_all, "scheduling_strategy": on_node(node, soft=False)}
            for node, count in gpus.items()
            if count > gpu_index(device)
        ]
    elif device == "cuda" or (device is None and any(gpus.values())):
        # Ray shows each actor only its own GPU.
        needs, places = "a GPU", [{"num_gpus": 1, "num_cpus": 0}] * sum(gpus.values())
    else:
        threads = worker.threads or 1
        count = sum(int(node["Resources"].get("CPU", 0)) // threads for node in nodes)
        needs, places = f"{threads} cores", [{"num_cpus": threads}] * count
        worker = replace(worker, device="cpu", threads=threads)
    if not places:
        raise BackendError(f"No node of the Ray cluster has {needs}. Change --device or --threads.")
    return worker, places


def spread(worker: Worker, tasks: Sequence[Task], address: str) -> Iterator[Outcome]:
    """Ray restarts a worker that dies and gives it its task again. Every node must see the same paths."""
    with private_ray() if address == "local" else nullcontext(require("ray")) as ray:
        joined = not ray.is_initialized()
        if joined:
            local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
            try:
                ray.init(address, log_to_driver=False, logging_level="ERROR", **local)
            except (ConnectionError, ValueError) as error:
                raise BackendError(
                    f"There is no Ray cluster at {address} ({first_line(error)}). Check `ray status`."
                ) from error
    actors = []
    try:
        worker, places = place_workers(worker, [node for node in ray.nodes() if node["Alive"]])
        remote = ray.remote(max_restarts=-1, max_task_retries=RETRIES, scheduling_strategy="SPREAD")(_Remote)
        actors = [remote.options(**place).remote(worker) for place in places[: len(tasks)]]
        pool = ray.util.ActorPool(actors)
        yield from in_two_rounds(lambda some: _run_on(pool, some), tasks)
    finally:
        for actor in actors:
            ray.kill(actor)
        if joined:
            ray.shutdown()


def _run_on(pool: Any, tasks: Sequence[Task]) -> Iterator[Outcome]:
    unanswered, reason = dict.fromkeys(tasks), ""
    for task in tasks:
        pool.submit(lambda actor, task: actor.do.remote(task), task)
    while pool.has_next():
        try:
            outcome = pool.get_next_unordered()
        except require("ray").exceptions.RayError as error:
            reason = first_line(error)
            continue
        if isinstance(outcome, MamError):
            raise outcome
        del unanswered[outcome.task]
        yield outcome
    for task in unanswered:
        yield Outcome(task, "failed", f"Its worker failed on every try ({reason}). Run it without --ray to see why.")
