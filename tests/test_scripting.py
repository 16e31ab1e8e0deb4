"""The commands in a shell pipeline: standard streams, exit codes, summaries and progress."""

import fcntl
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
import unicodedata
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.cli import bench_main, eval_main
from export.cli import build_main, export_main
from export.options import Options
from runtime import AccuracyError, Engine, progress
from runtime.cli import main
from runtime.command import Command, print_table, progress_bar, say
from runtime.streams import printable
from runtime.video import batch
from runtime.video.writing.sinks import Sink

from .helpers import BIN, COMMANDS, ball, fails, invoke, noise, python, snapshot, write_image
from .videos import balls, read_video, seeded, write_video


@pytest.fixture
def run(toy, tmp_path, monkeypatch):
    """run(*arguments): mam-run, in a folder that holds the video a.mp4."""
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.mp4", balls(3))
    return lambda *arguments: invoke(main, "--engine", toy, "--raw", *arguments)


def piped(toy, *arguments, **streams):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    return subprocess.Popen([BIN / "mam-run", "-", "--engine", toy, *arguments], env=buffered, **pipes | streams)


def test_boxes_come_while_the_input_is_still_open_and_a_closed_pipe_ends_quietly(toy, tmp_path):
    content = write_video(tmp_path / "a.nut", balls(200), "ffv1", options={"level": "1"}).read_bytes()
    with piped(toy, "-o", "-", bufsize=0) as run:
        run.stdin.write(content[: len(content) // 2])
        assert [json.loads(run.stdout.readline())["frame"] for _ in range(3)] == [0, 1, 2]
        run.stdout.close()
        with pytest.raises(BrokenPipeError):
            while True:
                run.stdin.write(content[len(content) // 2 :])
        assert (run.stderr.read(), run.wait(60)) == (b"", 141)


def test_an_mp4_with_its_index_at_the_end_is_read_from_a_file_and_explained_from_a_pipe(toy, tmp_path):
    video, output = write_video(tmp_path / "a.mp4", noise(30, 64, 96)), tmp_path / "b.mp4"
    with piped(toy, "-o", output) as run:
        (line,) = run.communicate(video.read_bytes(), 60)[1].decode().splitlines()
    assert "index at the end" in line
    assert (run.returncode, output.exists()) == (3, False)
    with video.open("rb") as file, piped(toy, "-o", output, "--raw", "--quiet", stdin=file) as run:
        assert run.communicate(timeout=60) == (b"", b"")
    assert len(read_video(output)) == 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((["--mode", "crop", "--aspect", text], "Give WIDTH:HEIGHT") for text in ["", "9x16", "9:", "0:1", "1:nan"]),
        (["--mode", "crop", "--aspect", "1:100"], "too thin"),
        (["--aspect", "9:16"], "--aspect is for --mode crop"),
        (["--mode", "mask", "--blur", "2"], "--blur is for --mode blur"),
        (["--mode", "blur", "--blur", "nan"], "Give a strength"),
        (["--mode", "crop", "--background", "red"], "--background is for --mode replace"),
        (["--start", "-1"], "0 or more seconds"),
        (["--duration", "0"], "more than 0 seconds"),
        (["-o", "-", "--mode", "mask"], "Only boxes"),
        (["-o", "-", "--json"], "cannot share standard output"),
        (["--json=a.mp4"], "ends in .json"),
        (["-o", "masks", "--format", "png", "--json", "masks/s.json"], "inside the output"),
        (["-o", "out/", "--format", "png", "--json", "out/a/s.json"], "inside the output"),
        (["-o", "out"], "give -o out/ for a folder"),
        (["-", "-o", "out/", "--ray", "local"], "cannot read standard input"),
        (["--workers-per-gpu", "2"], "needs Ray"),
        (["-o", "out/", "--ray", "local", "--workers-per-gpu", "0"], "--workers-per-gpu"),
        (["--threads", "1.5"], "Give a whole number"),
        (["--mode", "none"], "Choose from overlay"),
        (["--threads"], "--threads"),
        (["--mode", "[bold]x[/bold]"], "[bold]x[/bold]"),
        (["--overwirte"], "Did you mean --overwrite?"),
    ],
)
def test_bad_usage_gets_one_line_before_any_work(run, tmp_path, arguments, message):
    result = run("a.mp4", "-o", "b.mp4", *arguments)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, message in line) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.mp4"]


def test_exit_codes_tell_failures_apart(run, monkeypatch):
    assert run("a.mp4", "-o", "b.mp4", "--nonsense").exit_code == 2
    assert run("absent.mp4", "-o", "b.mp4").exit_code == 3
    assert run("a.mp4", "-o", "b.mp4", "--engine", "absent.onnx").exit_code == 3
    assert run("a.mp4", "absent.mp4", "-o", "out/").exit_code == 4
    assert run("a.mp4", "-o", "other/", "--device", "cuda:99").exit_code == 5


@pytest.mark.parametrize(
    ("error", "code"), [(AccuracyError("far"), 1), (MemoryError(), 1), (OSError(28, "full"), 1), (ImportError("x"), 5)]
)
def test_any_command_has_the_same_exit_codes(error, code):
    def failing():
        raise error

    assert invoke(Command(failing)).exit_code == code
    assert fails(Command(failing))


def test_every_command_states_the_version():
    said = [invoke(resolve_name(script), "--version").stdout for script in COMMANDS.values()]
    assert said == [f"mam-vsod {version('mam-vsod')}\n"] * 6


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_explains_every_option(name):
    result = invoke(resolve_name(COMMANDS[name]), "--nonsense", "-h")
    options = [line for line in result.stdout.splitlines() if line.startswith("  --")]
    assert (result.exit_code, len(options) >= 5) == (0, True)
    assert all(re.search(r"\S  +\w", line) for line in options)


@pytest.mark.parametrize("name", ["mam-run", "mam-build", "mam-bench", "mam-eval", "mam-train"])
def test_a_missing_argument_is_bad_usage(name):
    result = invoke(resolve_name(COMMANDS[name]), *(["--engine", "a.onnx", "-o", "b.mp4"] if name == "mam-run" else []))
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


def test_an_option_may_take_several_values_or_be_repeated():
    line = "--calib a [1] --size 64 --target=sm86 sm89 --calib none --fp16 --fp16 --size 96 --target sm90"
    assert export_main.parse(line.split()).keywords["options"] == Options(
        calib=[Path("a"), Path("[1]"), Path("none")], targets=["sm86", "sm89", "sm90"], fp16=True, size=96
    )
    call = build_main.parse(["--target", "sm86", "sm89", "-oa.plan", "a.onnx"])
    assert (call.args, call.keywords) == ((Path("a.onnx"),), {"target": ["sm86", "sm89"], "output": Path("a.plan")})


def test_an_empty_checkpoint_name_does_not_mean_the_shipped_weights(tmp_path):
    """This is what `--ckpt "$BEST"` becomes if the variable is not set."""
    assert fails(export_main, "--ckpt", "", "--backend", "onnx", "--out", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["-a.mp4", "[bold]a.mp4", "{a}.mp4", ":smile:.mp4"])
def test_a_file_name_is_plain_text(run, tmp_path, name):
    assert f"Wrote {name}: 3 frames" in run("a.mp4", "-o", name).stderr
    assert len(run("-qo", "-", "--", name).stdout.splitlines()) == 3


def test_inputs_may_stand_among_the_options_and_all_reach_the_batch(run, monkeypatch):
    calls = []
    monkeypatch.setattr(batch, "process_all", lambda *given, **options: calls.append((given, options)) or [])
    assert run("a.mp4", "-o", "out/", "b.mp4", "--ray=local", "--workers-per-gpu", 3, "--no-hardware").exit_code == 0
    (((inputs, _, _, settings), options),) = calls
    assert (list(inputs), settings.hardware, options["workers_per_gpu"]) == (["a.mp4", "b.mp4"], False, 3)


@pytest.mark.parametrize("arguments", [["-o", "out/a.jsonl"], ["-o", "out/", "--format", "jsonl"]])
def test_jsonl_implies_boxes(run, tmp_path, arguments):
    assert run("a.mp4", *arguments).exit_code == 0
    assert len((tmp_path / "out" / "a.jsonl").read_text().splitlines()) == 3


def test_a_quiet_batch_says_only_its_errors_and_its_summary_is_json(run, tmp_path):
    result = run("--json", "a.mp4", "absent.mp4", "-o", "out/", "--quiet")
    summary = json.loads(result.stdout)
    assert [line.partition(" ")[0] for line in result.stderr.splitlines()] == ["error:"]
    assert [summary[key] for key in ("complete", "done", "skipped", "failed", "frames")] == [False, 1, 0, 1, 3]
    done = next(entry for entry in summary["outputs"] if entry["status"] == "done")
    assert (done["input"], done["output"]) == (str(tmp_path / "a.mp4"), str(tmp_path / "out" / "a.mp4"))


@pytest.mark.parametrize(("source", "status"), [("a.mp4", "done"), ("absent.mp4", "failed")])
def test_the_summary_of_one_input_goes_to_a_file(run, tmp_path, source, status):
    result = run(source, "-o", "-", "--json", "summary.json")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["outputs"][0]["status"], summary["complete"]) == (status, status == "done")
    assert len(result.stdout.splitlines()) == summary["frames"]


@pytest.mark.parametrize("output", ["b.mp4", "out/"])
def test_the_library_reaches_the_engine(run, monkeypatch, output):
    asked, start = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *args, library: asked.append(library) or start(*args, library))
    assert run("a.mp4", "-o", output, "--library", "onnxruntime").exit_code == 0
    assert asked == ["onnxruntime"]


def test_a_log_gets_plain_lines_of_what_is_unfinished(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SHORTEST_PAUSE", 0.01)
    with progress_bar(quiet=True) as silent, progress_bar() as bar:
        silent.add_task("Unseen")
        bar.add_task("Finished", total=1, visible=False)
        bar.advance(bar.add_task("[Frames]", total=9), 3)
        log = ""
        while log.count("3/9") < 2:
            time.sleep(0.01)
            log += capsys.readouterr().err
    assert set(log.splitlines()) - {"[Frames]: 0/9"} == {"[Frames]: 3/9"}


def test_a_short_step_leaves_no_line(capsys):
    with progress_bar() as bar:
        assert list(bar.track(range(3))) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("content", ['{"annotations": 1}', '{"mam_vsod_report": 1}', '{"a": {"mam_vsod_run": 1}}'])
def test_json_never_replaces_a_file_that_the_command_did_not_write(run, toy, data_set, tmp_path, content):
    (tmp_path / "mine.json").write_text(content)
    before = snapshot(tmp_path)
    for output in ("b.mp4", "out/"):
        result = run("a.mp4", "-o", output, "--json", "mine.json", "--overwrite")
        assert (result.exit_code, "--json would replace" in result.stderr) == (3, True)
    assert "--json would replace" in fails(bench_main, "--engine", toy, "--json", "mine.json")
    assert "--json would replace" in fails(eval_main, "--engine", toy, "--data", data_set, "--json", "mine.json")
    assert snapshot(tmp_path) == before


def test_an_earlier_summary_is_replaced_even_by_a_run_that_fails_at_once(run, toy, tmp_path):
    (path := tmp_path / "s.json").touch()
    run("a.mp4", "-o", "out/", "--json", "s.json")
    assert json.loads(path.read_text())["complete"]
    run("a.mp4", "-o", "out/", "--json", "s.json", "--engine", "absent.onnx")
    summary = json.loads(path.read_text())
    assert (summary["complete"], "absent.onnx" in summary["error"]) == (False, True)
    assert "--json would replace" in fails(bench_main, "--engine", toy, "--json", "s.json")


@pytest.mark.parametrize(
    "arguments",
    [["a.mp4", "-o", "frames"], ["roll", "-o", "masks"], ["roll", "-o", "roll/masks"], ["roll", "-o", "roll/b.mp4"]],
)
def test_a_rerun_writes_where_the_first_run_did(run, tmp_path, arguments):
    write_image(tmp_path / "roll" / "photo.png", ball()[0])
    arguments = [*arguments, "--overwrite", *([] if "." in arguments[-1] else ["--format", "png"])]
    assert run(*arguments, "--mode", "mask").exit_code == 0
    first = snapshot(tmp_path)
    assert run(*arguments).exit_code == 0
    assert snapshot(tmp_path).keys() == first.keys()
    assert snapshot(tmp_path) != first


def test_ctrl_c_interrupts_a_long_step_and_the_summary_names_what_failed_or_is_left(run, tmp_path, monkeypatch):
    def long_step(*_):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(30)
        pytest.fail("The signal did not interrupt the step.")

    monkeypatch.setattr(Sink, "write", long_step)
    write_video(tmp_path / "b.mp4", balls(1))
    result = run("absent.mp4", "a.mp4", "b.mp4", "-o", "out/", "--json")
    statuses = {Path(entry["input"]).stem: entry["status"] for entry in json.loads(result.stdout)["outputs"]}
    assert statuses == {"absent": "failed", "a": "unfinished", "b": "unfinished"}
    error, totals, _ = result.stderr.splitlines()
    assert (result.exit_code, "absent.mp4" in error, totals.endswith("1 failed, 2 unfinished")) == (130, True, True)
    assert not snapshot(tmp_path / "out")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's small pipes")
def test_one_signal_ends_a_run_whose_reader_has_stalled(toy, tmp_path):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    video = write_video(tmp_path / "a.mp4", balls(100))
    with video.open("rb") as file, piped(toy, "-o", "-", "-q", stdin=file, stdout=writer) as run:
        try:
            os.close(writer)
            assert os.read(reader, 1)
            time.sleep(0.5)  # The pipe fills after about 25 frames.
            run.terminate()
            assert (run.wait(30), run.stderr.read()) == (130, b"Interrupted.\n")
        finally:
            os.close(reader)


def test_a_second_signal_ends_a_cleanup_that_hangs_but_a_duplicate_does_not():
    code = """
import os, signal, time
from runtime.command import Command
def work():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.6)
        print("cleaning", flush=True)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(30)
        print("too late")
Command(work)([])"""
    result = python(code)
    assert (result.returncode, result.stdout, result.stderr) == (130, "cleaning\n", "")


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2</dev/null"])
def test_a_closed_or_unwritable_stream_harms_no_other(tmp_path, redirection):
    code = """
import os, sys
from runtime.command import Command, say
def work():
    with open("file", "w") as file:
        say("message")
        print("result", sys.stdout.isatty())
        file.write(str(file.fileno() > 2))
Command(work)([])"""
    command = ["sh", "-c", f'exec "$0" -c "$1" {redirection}', sys.executable, code]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, (tmp_path / "file").read_text()) == (0, "True")
    assert result.stdout == ("" if " >&-" in redirection else "result False\n")


@settings(seeded, max_examples=50)
@given(st.text(st.characters(exclude_categories=())))
@example("\x9b\udc9b\u2028\x7f")
def test_printable_text_is_one_line_without_control_characters(text):
    shown = printable(text)
    assert not {unicodedata.category(character) for character in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert shown == text or not text.isprintable()


def test_no_kind_of_message_shows_a_control_character(monkeypatch):
    name = "é\n\x1b[2J"
    monkeypatch.setattr(logger := logging.getLogger("unhandled"), "propagate", False)

    def work():
        say(name)
        logger.warning(name)
        print_table(name, ["A wide enough column"], [[name]])
        bar = progress_bar(quiet=True)
        bar.add_task(name)
        bar.console.print(bar.get_renderable())
        raise AccuracyError("\x1b")

    output = invoke(Command(work)).output
    assert (output.count(r"é\n\x1b[2J"), "\x1b" in output) == (5, False)
