import hashlib
import inspect
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from runtime import BackendError, Engine, InputError
from runtime.cli import main
from runtime.errors import UsageError
from runtime.files import claim
from runtime.signals import handle_stop_signals
from runtime.video.batch import process_all
from runtime.video.batches.cluster import place_workers, private_ray, run_on_ray
from runtime.video.batches.planning import Task
from runtime.video.batches.worker import Outcome, Worker
from runtime.video.job import process
from runtime.video.reading import find_inputs
from runtime.video.settings import Settings

from .helpers import BIN, ball, invoke, snapshot, write_image, write_toy_engine
from .videos import balls, write_video

RAW = Settings(raw=True)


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
    for t in range(2):
        write_image(root / "scans" / f"{t}.png", ball(t)[0])
    (root / "notes.txt").write_text("not a video")
    return root


def test_a_tree_keeps_its_shape_and_a_second_run_does_nothing(toy, archive):
    arguments = [archive, "--engine", toy, "-o", f"{archive}/out/"]
    assert "6 done" in invoke(main, *arguments).stderr
    assert set(outputs(archive / "out")) == {
        "a.mp4",
        "2026/b.mp4",
        "2026/b.png",
        "2026/[red] trip/c.v2.mp4",
        "scans/0.png",
        "scans/1.png",
    }
    before = times(archive / "out")
    result = invoke(main, *arguments)
    assert (result.exit_code, result.stderr) == (0, "0 done, 6 skipped, 0 stale, 0 failed\n")
    assert times(archive / "out") == before


@pytest.mark.parametrize("kind", ["mp4", "png"])
def test_outputs_are_inputs_only_if_their_folder_is_named(toy, tmp_path, caplog, kind):
    video, photo = tmp_path / "trip" / "a.mov", tmp_path / "roll" / "b.png"
    write_image(photo, ball()[0])
    video.parent.mkdir()
    write_video(video, balls(1))

    def sources(root, folder, **settings):
        outcomes = process_all([root], tmp_path / folder, toy, Settings(raw=True, **settings))
        return {Path(outcome.task.source) for outcome in outcomes if outcome.status != "failed"}

    sources(tmp_path, "masks", format=kind)
    (outcome,) = process_all([video], video.parent, toy, RAW)  # This output lies beside its input.
    assert outcome.status == "done"
    assert sources(tmp_path, "overlays") == {video, photo}
    assert "Left out what mam-run wrote earlier" in caplog.text
    assert find_inputs(tmp_path) == [photo.parent, video]
    assert len(sources(tmp_path / "masks", "chained")) == 2
    shutil.rmtree(video.parent)
    shutil.rmtree(photo.parent)
    assert sources(tmp_path, "overlays") == set()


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
    assert result.exit_code == 4
    for part in ("0 [bold]broken.mp4", "absent.mp4", "6 done, 0 skipped, 0 stale, 2 failed"):
        assert part in result.stderr


def test_no_odd_entry_stops_the_rest(toy, tmp_path, monkeypatch):
    root, out = tmp_path / "in", tmp_path / "out"
    for folder in (root / "locked", root / "blocked", root / "piped", out):
        folder.mkdir(parents=True)
    good = ["a.ts", "x" * 252 + ".ts", os.fsdecode(b"\xff.ts"), "looped.ts", "later.ts", "blocked/a.ts"]
    for name in good:
        shutil.copy(write_video(tmp_path / "a.ts", balls(2)), root / name)
    for link in (root / "loop", root / "a.mp4", out / "looped.mp4"):
        link.symlink_to(link)
    (root / "up").symlink_to(root)
    os.mkfifo(root / "pipe.mp4")
    os.mkfifo(root / "piped" / "1.png")
    (out / "blocked").write_text("mine")
    (out / "later.mp4").write_text("mine")
    write_manifest(out / "later.mp4", {"format": 99})
    listed = Path.iterdir  # Permissions would not stop root.

    def iterdir(folder):
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return listed(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    outcomes = list(process_all([root, tmp_path / ("y" * 300), root / "loop"], out, toy, overwrite=True))
    failed = {Path(outcome.task.source).name: outcome.message for outcome in outcomes if outcome.status != "done"}
    assert {Path(outcome.task.source).name for outcome in outcomes if outcome.status == "done"} == set(good[:3])
    assert set(failed) == {"locked", "loop", "a.mp4", "pipe.mp4", "1.png", "y" * 300, "looped.ts", "later.ts", "a.ts"}
    assert "later release" in failed["later.ts"]
    assert not [message for message in failed.values() if "Error" in message]
    assert (out / "a.mp4").is_file()


def write_manifest(output, content):
    (folder := output.parent / ".mam-run").mkdir(exist_ok=True)
    (folder / f"{hashlib.sha256(output.name.encode()).hexdigest()[:16]}.json").write_text(json.dumps(content))


def write_as_the_first_release(output, frames, engine):
    def stamp(*files):
        return [len(files), sum(f.stat().st_size for f in files), max(f.stat().st_mtime_ns for f in files)]

    output.parent.mkdir()
    output.write_bytes(b"made by 0.1.0")
    chosen = {"mode": "overlay", "format": "mp4"} | dict.fromkeys(["background", "fps", "hardware", "background_file"])
    made_from = {"engine": hashlib.sha256(engine.read_bytes()).hexdigest(), "settings": chosen, "input": stamp(*frames)}
    write_manifest(output, {"format": 1, **made_from, "output": stamp(output)})


def test_the_first_releases_manifest_is_accepted_and_then_notices_a_rename(toy, tmp_path):
    frames, output = [tmp_path / "a" / f"{t}.png" for t in range(2)], tmp_path / "out" / "a.mp4"
    for t, path in enumerate(frames):
        write_image(path, ball(t)[0])
    write_as_the_first_release(output, frames, toy)
    assert [outcome.status for outcome in process_all([tmp_path / "a"], output.parent, toy, RAW)] == ["skipped"]
    frames[0].rename(frames[0].with_stem("2"))
    assert [outcome.status for outcome in process_all([tmp_path / "a"], output.parent, toy, RAW)] == ["stale"]


@pytest.mark.parametrize("kind", ["mp4", "png"])
def test_two_runs_into_one_folder_share_the_work(toy, tmp_path, kind):
    videos = [write_video(tmp_path / f"{name}.mp4", balls(12)) for name in "ab"]
    arguments, second = (videos, tmp_path / "out", toy, Settings("mask", kind)), []

    def run_another(done, _):
        if done == 6 and not second:
            second.extend(process_all(*arguments, overwrite=True))

    first = list(process_all(*arguments, progress=run_another))
    assert [(outcome.status, outcome.frames) for outcome in first] == [("done", 12), ("skipped", 0)]
    assert [(outcome.status, outcome.frames) for outcome in second] == [("done", 12), ("failed", 0)]
    assert "Another run is writing" in second[1].message
    assert len(outputs(tmp_path / "out")) == (24 if kind == "png" else 2)


def test_an_output_that_another_run_has_locked_is_tried_again_at_the_end(toy, tmp_path):
    outcomes = process_all([write_video(tmp_path / f"{name}.mp4", balls(2)) for name in "ab"], tmp_path / "out", toy)
    with claim(tmp_path / "out" / "a.mp4"):
        assert next(outcomes).task.output.name == "b.mp4"
    assert [(outcome.task.output.name, outcome.status) for outcome in outcomes] == [("a.mp4", "done")]


def test_frames_that_went_missing_from_the_temporary_folder_are_not_published(toy, tmp_path):
    def remove_one(done, _):
        if done == 3:
            next(tmp_path.glob("out/.mam-*/unfinished/*.png")).unlink()

    video = write_video(tmp_path / "a.mp4", balls(5))
    (outcome,) = process_all([video], tmp_path / "out", toy, Settings(format="png"), progress=remove_one)
    assert (outcome.status, outputs(tmp_path / "out")) == ("failed", {})


def test_what_we_did_not_write_is_not_replaced_unasked_and_an_input_never(toy, tmp_path):
    video, out = write_video(tmp_path / "a.mp4", balls(5)), tmp_path / "out.mp4"
    write_image(tmp_path / "hidden" / ".mine.png", ball()[0])
    write_image(tmp_path / "frames" / "1.png", ball()[0])
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "1.png").symlink_to(tmp_path / "frames" / "1.png")
    (tmp_path / "link.mp4").symlink_to(tmp_path / "absent")
    before, png = outputs(tmp_path), Settings(format="png")
    with Engine(toy) as engine:
        for arguments, message in [
            ((video, out, engine, None, False, lambda *_: out.write_text("mine")), "Add --overwrite"),
            ((video, tmp_path / "hidden", engine, png, True), "holds other images"),
            ((video, tmp_path / "link.mp4", engine), "exists"),
            ((f"file://{video}", video, engine, None, True), "would change the input"),
            ((tmp_path / "links", tmp_path / "frames", engine, png, True), "would change the input"),
        ]:
            with pytest.raises(InputError, match=message):
                process(*arguments)
    assert outputs(tmp_path) == before | {"out.mp4": b"mine"}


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
    assert (result.exit_code, outputs(out)) == (4, before)
    assert change in result.stderr
    assert "1 done" in invoke(main, *arguments, "--overwrite").stderr
    assert "1 skipped" in invoke(main, *arguments).stderr


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ({}, {"raw": True}, "stale"),
        ({"raw": True}, {}, "stale"),
        ({"mode": "crop"}, {"aspect": "1:1"}, "stale"),
        ({"mode": "blur"}, {"blur": 2}, "stale"),
        ({}, {"start": 0.04}, "stale"),
        ({}, {"duration": 0.04}, "stale"),
        ({"mode": "crop"}, {"aspect": "18:32"}, "skipped"),
        ({"mode": "blur"}, {"blur": 1, "start": 0}, "skipped"),
        ({"mode": "boxes"}, {"raw": True}, "skipped"),
    ],
)
def test_an_option_that_changes_the_output_makes_it_stale(toy, tmp_path, before, after, status):
    arguments = [write_video(tmp_path / "a.mp4", balls(2))], tmp_path / "out", toy
    assert [outcome.status for outcome in process_all(*arguments, Settings(**before))] == ["done"]
    after = {"mode": before.get("mode", "overlay")} | after
    assert [outcome.status for outcome in process_all(*arguments, Settings(**after))] == [status]


def copy_earlier_outputs(tmp_path):
    """Commit 5748ef1 wrote format1, 8632713 format2 and c475e0e refined. Git keeps no times, so times.json has them."""
    root = shutil.copytree(Path(__file__).with_name("earlier_outputs"), tmp_path / "copy")
    for name, changed in json.loads((root / "times.json").read_text()).items():
        os.utime(root / name, ns=(changed, changed))
    return root


@pytest.mark.parametrize(("folder", "raw"), [("format1", True), ("format2", True), ("refined", False)])
def test_outputs_of_earlier_commits_are_done_only_for_the_settings_that_made_them(tmp_path, folder, raw):
    root = copy_earlier_outputs(tmp_path)
    before = outputs(root / folder)

    def run(mode, **options):
        (outcome,) = process_all([root / "in"], root / folder, root / "toy.onnx", Settings(mode, **options))
        return outcome

    for _ in range(2):  # The first round rewrites the manifests, which must not change what they mean.
        assert [run("blur", raw=raw).status, run("boxes").status] == ["skipped"] * 2
        for outcome in (
            run("blur", raw=not raw),
            run("blur", raw=raw, blur=2),
            run("blur", raw=raw, duration=1),
            run("mask", raw=raw),
        ):
            assert outcome.status == "stale"
            assert "made with other settings. Add --overwrite" in outcome.message
    assert outputs(root / folder) == before


def test_a_background_whose_name_is_not_utf_8_can_be_recorded(toy, tmp_path):
    write_image(tmp_path / "b.png", ball()[0])
    background = (tmp_path / "b.png").rename(tmp_path / os.fsdecode(b"\xff.png"))
    video = write_video(tmp_path / "a.mp4", balls(2))
    arguments = [video], tmp_path / "out", toy, Settings("replace", background=str(background))
    assert [outcome.status for _ in range(2) for outcome in process_all(*arguments)] == ["done", "skipped"]


def test_overwriting_a_cameras_recording_is_never_advised(toy, tmp_path):
    (tmp_path / "camera-0.mp4").write_bytes(b"a recording")
    (outcome,) = process_all(["camera:0"], tmp_path, toy)
    assert outcome.status == "stale"
    assert "Move it away" in outcome.message
    assert "--overwrite" not in outcome.message


def test_a_single_run_says_that_overwriting_would_lose_a_recording(toy, tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"a recording")
    os.mkfifo(tmp_path / "pipe")
    result = invoke(main, tmp_path / "pipe", "--engine", toy, "-o", tmp_path / "a.mp4")
    assert (result.exit_code, "only if that recording may be lost" in result.stderr) == (3, True)


def test_a_folder_with_other_files_is_never_replaced(toy, tmp_path):
    (tmp_path / "out" / "a").mkdir(parents=True)
    (tmp_path / "out" / "a" / "thesis.txt").write_text("mine")
    video = write_video(tmp_path / "a.mp4", balls(2))
    result = invoke(main, video, "--engine", toy, "-o", f"{tmp_path}/out/", "--format", "png", "--overwrite")
    assert (result.exit_code, outputs(tmp_path / "out")) == (4, {"a/thesis.txt": b"mine"})


@pytest.fixture(scope="module")
def many(once, toy):
    """Six videos of different lengths, and their masks from an undisturbed run.

    Masks are used because their bytes can be compared. With AVX-512, x264 encodes colour differently on each run.
    """

    def make(folder):
        (folder / "in").mkdir()
        for seed in range(6):
            write_video(folder / "in" / f"{seed}.mp4", balls(400 + seed, seed=seed))
        list(process_all([folder / "in"], folder / "out", toy, Settings("mask", raw=True)))
        assert len(set(outputs(folder / "out").values())) == 6

    return once("many", make)


def masks_command(toy, many, out):
    return [BIN / "mam-run", many / "in", "--engine", toy, "-o", f"{out}/", "--mode", "mask", "--raw"]


def wait_until_midway(run, out):
    while not (times(out) and list(out.glob(".mam-*-*/unfinished"))):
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
        workers, finished = children("ray::_Actor"), times(tmp_path)
        assert len({worker.ppid() for worker in workers}) == 2
        os.kill(next((w for w in workers if "_Actor.process" in w.cmdline()[0]), workers[0]).pid, signal.SIGKILL)
        assert "0 stale, 0 failed" in run.communicate(timeout=300)[1]
    assert outputs(tmp_path) == outputs(many / "out")
    assert finished.items() <= times(tmp_path).items()


def placed(device, gpus, cores=4, tasks=100, workers_per_gpu=None):
    """Place workers on nodes that have the given numbers of GPUs."""
    nodes = [{"NodeID": str(i + 1) * 56, "Resources": {"CPU": cores, "GPU": count}} for i, count in enumerate(gpus)]
    worker = Worker(engine_path=Path(), engine_checksum="", settings=Settings(), overwrite=False, device=device)
    return place_workers(worker, nodes, tasks, workers_per_gpu)


@pytest.mark.parametrize(
    ("options", "nodes"),
    [({"cores": 2}, "13"), ({"cores": 64}, "13131313"), ({"workers_per_gpu": 3}, "131313"), ({"tasks": 3}, "131")],
)
def test_ray_runs_on_the_gpu_that_was_named_in_each_node_that_has_it(options, nodes):
    pytest.importorskip("ray")
    worker, placements = placed("cuda:1", gpus=[2, 1, 4], **options)
    assert worker.device == "cuda:1"
    assert "".join(placement["scheduling_strategy"].node_id[0] for placement in placements) == nodes


@pytest.mark.parametrize(
    ("device", "gpus", "workers_per_gpu", "missing"),
    [("cuda:4", [2, 1, 4], None, "cuda:4"), ("cuda", [0], None, "a GPU"), (None, [0], 2, "a GPU")],
)
def test_a_cluster_without_the_needed_gpu_is_refused(device, gpus, workers_per_gpu, missing):
    with pytest.raises(BackendError, match=f"No node of the Ray cluster has {missing}"):
        placed(device, gpus, workers_per_gpu=workers_per_gpu)


@pytest.mark.parametrize(
    ("device", "gpus", "runs_on", "workers"),
    [("cuda", [2, 1], "cuda", 3), (None, [2, 1], None, 3), (None, [0, 0], "cpu", 8), ("cpu", [2, 1], "cpu", 8)],
)
def test_ray_gives_each_gpu_or_each_core_a_worker(device, gpus, runs_on, workers):
    worker, placements = placed(device, gpus)
    assert (worker.device, len(placements)) == (runs_on, workers)


@pytest.mark.parametrize("device", ["cuda", None])
@pytest.mark.parametrize(
    ("options", "workers", "fraction"),
    [
        ({"cores": 64}, 12, 1 / 4),
        ({"cores": 12}, 9, 1 / 3),
        ({"cores": 1}, 3, 1),
        ({"cores": 1, "workers_per_gpu": 6}, 18, 1 / 6),
        ({"cores": 64, "workers_per_gpu": 1}, 3, 1),
        ({"cores": 64, "tasks": 2}, 2, 1),
        ({"cores": 64, "tasks": 7}, 6, 1 / 2),
    ],
)
def test_gpus_are_shared_as_far_as_the_cores_and_the_tasks_allow(device, options, workers, fraction):
    _, placements = placed(device, [2, 0, 1], **options)
    assert [placement["num_gpus"] for placement in placements] == [fraction] * workers


def test_a_real_ray_gives_every_gpu_the_same_number_of_workers(toy, tmp_path):
    """Ray is told that there are two GPUs. Each worker reports the one that it was given, and opens no engine."""
    pytest.importorskip("ray")

    class ReportingWorker(Worker):
        def process(self, task, stop):
            return Outcome(task, "done", f"{os.environ['CUDA_VISIBLE_DEVICES']} {os.getpid()}")

    worker = ReportingWorker(engine_path=toy, engine_checksum="", settings=Settings(), overwrite=False)
    tasks = [Task(str(number), tmp_path, "mp4") for number in range(5)]
    resources = {"num_cpus": 0, "num_gpus": 2, "object_store_memory": 80 * 2**20}
    with private_ray() as ray, ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources):
        workers = {outcome.message for outcome in run_on_ray(worker, tasks, "local", workers_per_gpu=4)}
        assert sorted(Counter(report.split()[0] for report in workers).values()) == [2, 2]
        check_that_ctrl_c_keeps_recordings_and_starts_no_task(toy, tmp_path)  # Starting Ray again would be slow.


def check_that_ctrl_c_keeps_recordings_and_starts_no_task(toy, folder):
    class RecordingWorker(Worker):
        def process(self, task, stop):
            (folder / task.source).touch()
            while not stop.is_set():
                time.sleep(0.01)
            return Outcome(task, "done", stopped=True)

    def interrupt():
        while not (folder / "0").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    worker = RecordingWorker(engine_path=toy, engine_checksum="", settings=RAW, overwrite=False, device="cuda:0")
    tasks, outcomes = [Task(str(number), folder, "mp4") for number in range(3)], []
    threading.Thread(target=interrupt, daemon=True).start()
    with handle_stop_signals(130), pytest.raises(KeyboardInterrupt):
        outcomes += run_on_ray(worker, tasks, "local", workers_per_gpu=1)
    assert [(outcome.task, outcome.stopped) for outcome in outcomes] == [(tasks[0], True)]
    assert not (folder / "1").exists()


def test_ray_keeps_openvino_off_the_gpus(toy, archive, tmp_path, monkeypatch):
    workers = []
    monkeypatch.setattr("runtime.video.batch.run_on_ray", lambda worker, *_: workers.append(worker) or [])
    list(process_all([archive], tmp_path / "out", toy, ray="local", library="openvino"))
    assert [(worker.device, worker.library) for worker in workers] == [("cpu", "openvino")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers_per_gpu": 0, "ray": "local"}, "Give 1 or more"),
        ({"workers_per_gpu": 2}, "needs Ray"),
        ({"workers_per_gpu": 2, "ray": "local", "device": "cpu"}, "is for GPUs"),
        ({"workers_per_gpu": 2, "ray": "local", "library": "openvino"}, "is for GPUs"),
    ],
)
def test_a_misused_workers_per_gpu_is_refused_before_ray_starts(toy, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        list(process_all([tmp_path / "a.mp4"], tmp_path / "out", toy, **options))


def test_ray_still_has_the_private_names_that_keep_it_off_the_network():
    """The two-node test shows that no API server starts. This one shows which private name a new Ray has changed."""
    ray = pytest.importorskip("ray")
    from ray._private.node import Node

    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    assert '"_node_ip_address"' in inspect.getsource(ray.init)


def test_a_wrong_device_is_refused_before_ray_starts(toy, archive, tmp_path):
    with pytest.raises(InputError, match="no device 'gpu'"):
        list(process_all([archive], tmp_path / "out", toy, device="gpu", ray="local"))
