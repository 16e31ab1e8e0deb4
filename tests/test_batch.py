import os
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from runtime import BackendError, InputError
from runtime.cli import main
from runtime.video.batch import process_all
from runtime.video.batches.cluster import place_workers, private_ray
from runtime.video.batches.worker import Worker
from runtime.video.settings import Settings

from .helpers import BIN, ball, invoke, snapshot, write_image, write_toy_engine
from .videos import balls, write_video


def outputs(folder):
    return {str(path): content for path, content in snapshot(folder).items() if ".mam-run" not in path.parts}


def times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("[!.]*.mp4")}


@pytest.fixture
def archive(tmp_path):
    root = tmp_path / "archive"
    (root / "2026" / "[red] trip").mkdir(parents=True)
    for name in ("a.mp4", "2026/b.MOV", "2026/[red] trip/c.v2.mkv"):
        write_video(root / name, balls(5))
    write_image(root / "2026" / "b.jpg", ball()[0])
    write_image(root / "scans" / "1.png", ball()[0])
    (root / "notes.txt").write_text("not a video")
    return root


def test_a_tree_keeps_its_shape_and_a_second_run_does_nothing(toy, archive):
    arguments = [archive, "--engine", toy, "-o", f"{archive}/out/"]
    assert "4 done" in invoke(main, *arguments).stderr
    assert set(outputs(archive / "out")) == {"a.mp4", "2026/b.mp4", "2026/[red] trip/c.v2.mp4", "scans.mp4"}
    before = times(archive / "out")
    result = invoke(main, *arguments)
    assert (result.exit_code, result.stderr) == (0, "0 done, 4 skipped, 0 stale, 0 failed\n")
    assert times(archive / "out") == before


def test_inputs_that_would_share_a_name_are_kept_apart(toy, tmp_path):
    paths = [tmp_path / name for name in ("x/a.mp4", "x/a.mov", "y/A.mp4")]
    for length, path in enumerate(paths, 1):
        path.parent.mkdir(exist_ok=True)
        write_video(path, balls(length))
    outcomes = list(process_all([*paths, paths[0]], tmp_path / "out", toy))
    assert [outcome.frames for outcome in outcomes] == [1, 2, 3]
    assert len({name.lower() for name in outputs(tmp_path / "out")}) == 3
    assert {outcome.status for outcome in process_all(paths[::-1], tmp_path / "out", toy)} == {"skipped"}


def test_one_bad_file_does_not_stop_the_rest(toy, archive, tmp_path):
    (archive / "0 [bold]broken.mp4").write_bytes(b"junk")
    result = invoke(main, archive, tmp_path / "absent.mp4", "--engine", toy, "-o", f"{tmp_path}/out/")
    assert result.exit_code == 1
    for part in ("0 [bold]broken.mp4", "absent.mp4", "4 done, 0 skipped, 0 stale, 2 failed"):
        assert part in result.stderr


@pytest.mark.parametrize("change", ["engine", "settings", "input", "changed since", "no record"])
def test_a_stale_output_is_redone_only_when_asked(toy, tmp_path, change):
    engine, video, out = shutil.copy(toy, tmp_path), write_video(tmp_path / "a.mp4", balls(5)), tmp_path / "out"
    arguments = [video, "--engine", engine, "-o", f"{out}/"]
    invoke(main, *arguments)
    {
        "engine": lambda: write_toy_engine(engine, gain=0.1),
        "settings": lambda: arguments.extend(["--mode", "mask"]),
        "input": lambda: write_video(video, balls(6)),
        "changed since": lambda: (out / "a.mp4").write_bytes(b"edited"),
        "no record": lambda: shutil.rmtree(out / ".mam-run"),
    }[change]()
    before, result = outputs(out), invoke(main, *arguments)
    assert (result.exit_code, outputs(out)) == (1, before)
    assert change in result.stderr
    assert "1 done" in invoke(main, *arguments, "--overwrite").stderr
    assert "1 skipped" in invoke(main, *arguments).stderr


def test_a_folder_with_other_files_is_never_replaced(toy, tmp_path):
    (tmp_path / "out" / "a").mkdir(parents=True)
    (tmp_path / "out" / "a" / "thesis.txt").write_text("mine")
    video = write_video(tmp_path / "a.mp4", balls(2))
    result = invoke(main, video, "--engine", toy, "-o", f"{tmp_path}/out/", "--format", "png", "--overwrite")
    assert (result.exit_code, outputs(tmp_path / "out")) == (1, {"a/thesis.txt": b"mine"})


@pytest.fixture(scope="module")
def many(once, toy):
    """Six videos of different lengths, and their masks from an undisturbed run.

    Masks, because their bytes can be compared: with AVX-512, x264's settings for pictures give others on each run.
    """

    def make(folder):
        (folder / "in").mkdir()
        for seed in range(6):
            write_video(folder / "in" / f"{seed}.mp4", balls(400 + seed, seed=seed))
        list(process_all([folder / "in"], folder / "out", toy, Settings("mask")))
        assert len(set(outputs(folder / "out").values())) == 6

    return once("many", make)


def masks_command(toy, many, out):
    return [BIN / "mam-run", many / "in", "--engine", toy, "-o", f"{out}/", "--mode", "mask"]


def wait_until_midway(run, out):
    while not (times(out) and list(out.glob(".mam-*-*/draft"))):
        assert run.poll() is None
        time.sleep(0.005)


def test_after_kill_9_a_second_run_ends_as_an_undisturbed_one(toy, many, tmp_path):
    command = masks_command(toy, many, tmp_path)
    with subprocess.Popen(command) as run:
        wait_until_midway(run, tmp_path)
        run.kill()
    finished = times(tmp_path)
    assert len(finished) < 6
    summary = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert f"{6 - len(finished)} done, {len(finished)} skipped" in summary
    assert outputs(tmp_path) == outputs(many / "out")
    assert finished.items() <= times(tmp_path).items()


def children(name):
    return [
        p
        for p in psutil.Process().children(recursive=True)
        if name in " ".join(p.as_dict(["cmdline"])["cmdline"] or [])
    ]


@pytest.fixture
def two_nodes(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps the command's Ray to the loopback address too.
    pytest.importorskip("ray")
    node = {"num_cpus": 1, "num_gpus": 0, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    with private_ray():
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def test_a_ray_cluster_of_two_nodes_survives_a_killed_worker(two_nodes, toy, many, tmp_path):
    assert two_nodes.address.startswith("127.0.0.1:")
    assert not children("dashboard/dashboard.py")
    command = [*masks_command(toy, many, tmp_path), "--ray", two_nodes.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        wait_until_midway(run, tmp_path)
        workers, finished = children("ray::_Remote"), times(tmp_path)
        assert len({worker.ppid() for worker in workers}) == 2
        os.kill(next((w for w in workers if "_Remote.do" in w.cmdline()[0]), workers[0]).pid, signal.SIGKILL)
        assert "0 stale, 0 failed" in run.communicate(timeout=300)[1]
    assert outputs(tmp_path) == outputs(many / "out")
    assert finished.items() <= times(tmp_path).items()


def placed(toy, device, gpus):
    nodes = [{"NodeID": str(i + 1) * 56, "Resources": {"CPU": 4.0, "GPU": count}} for i, count in enumerate(gpus)]
    return place_workers(Worker(toy, "", Settings(), False, device), nodes)


def test_ray_runs_on_the_gpu_that_was_named_in_each_node_that_has_it(toy):
    pytest.importorskip("ray")
    worker, places = placed(toy, "cuda:1", gpus=[2, 1, 4])
    assert worker.device == "cuda:1"
    assert [place["scheduling_strategy"].node_id[0] for place in places] == ["1", "3"]
    with pytest.raises(BackendError, match="No node of the Ray cluster has cuda:4"):
        placed(toy, "cuda:4", gpus=[2, 1, 4])


@pytest.mark.parametrize(
    ("device", "gpus", "runs_on", "workers"),
    [("cuda", [2, 1], "cuda", 3), (None, [2, 1], None, 3), (None, [0, 0], "cpu", 8), ("cpu", [2, 1], "cpu", 8)],
)
def test_ray_gives_each_gpu_or_each_core_a_worker(toy, device, gpus, runs_on, workers):
    worker, places = placed(toy, device, gpus)
    assert (worker.device, len(places)) == (runs_on, workers)


def test_a_wrong_device_is_refused_before_ray_starts(toy, archive, tmp_path):
    with pytest.raises(InputError, match="no device 'gpu'"):
        list(process_all([archive], tmp_path / "out", toy, device="gpu", ray="local"))
