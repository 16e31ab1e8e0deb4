"""Tasks on a Ray cluster: one long-lived engine for each GPU, or for each share of the CPUs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import ModuleType
from unittest.mock import patch

from ..errors import BackendError, MamError, first_line, require
from ..spec import read_spec
from .batch import Outcome, Worker
from .naming import Task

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
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        if worker.device != "cpu" and (gpus or worker.device) and not read_spec(worker.engine_path).cpu_only:
            # Ray shows each actor only its own GPU.
            count, needs, worker = gpus, {"num_gpus": 1, "num_cpus": 0}, replace(worker, device="cuda:0")
        else:
            threads = worker.threads or 1
            count, needs = sum(int(node.get("CPU", 0)) // threads for node in nodes), {"num_cpus": threads}
            worker = replace(worker, device="cpu", threads=threads)
        if not count:
            raise BackendError(
                f"No node of the Ray cluster has what a worker needs ({needs}). Change --device or --threads."
            )
        remote = ray.remote(max_restarts=-1, max_task_retries=RETRIES, scheduling_strategy="SPREAD", **needs)(_Remote)
        actors = [remote.remote(worker) for _ in range(min(count, len(tasks)))]
        pool, unanswered = ray.util.ActorPool(actors), dict.fromkeys(tasks)
        for task in tasks:
            pool.submit(lambda actor, task: actor.do.remote(task), task)
        reason = ""
        while pool.has_next():
            try:
                outcome = pool.get_next_unordered()
            except ray.exceptions.RayError as error:
                reason = first_line(error)
                continue
            if isinstance(outcome, MamError):
                raise outcome
            del unanswered[outcome.task]
            yield outcome
        for task in unanswered:
            yield Outcome(
                task, "failed", f"Its worker failed on every try ({reason}). Run it without --ray to see why."
            )
    finally:
        for actor in actors:
            ray.kill(actor)
        if joined:
            ray.shutdown()
