"""Temporary folders and lock files: a killed run's are removed, but never a live run's or the user's own files."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from runtime.files import BusyError, atomic, claim, remove_leftovers, scratch_in

from .helpers import snapshot


@contextmanager
def another_run(folder):
    """A process that is writing `folder`/a. It is killed at the end of the block."""
    code = """
import sys, pathlib
from runtime.files import atomic, claim
path = pathlib.Path(sys.argv[1], "a")
with claim(path), atomic(path) as temporary:
    temporary.write_text("half")
    print(flush=True)
    input()"""
    with subprocess.Popen([sys.executable, "-c", code, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        try:
            assert run.stdout.readline()
            yield
        finally:
            run.kill()


def test_a_temporary_file_is_kept_while_its_run_lives_and_removed_by_the_next_run(tmp_path):
    with another_run(tmp_path):
        before = snapshot(tmp_path)
        with scratch_in(tmp_path), pytest.raises(BusyError, match="Another run is writing"), claim(tmp_path / "a"):
            pass
        assert snapshot(tmp_path) == before
    assert b"half" in snapshot(tmp_path).values()
    with atomic(tmp_path / "b") as temporary:
        temporary.write_text("whole")
    assert list(tmp_path.iterdir()) == [tmp_path / "b"]


def test_another_hosts_temporary_file_is_removed_only_after_a_day_without_changes(tmp_path, monkeypatch):
    with another_run(tmp_path):
        pass
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    remove_leftovers(tmp_path)
    assert b"half" in snapshot(tmp_path).values()
    for path in tmp_path.rglob("*"):
        os.utime(path, (1, 1))
    remove_leftovers(tmp_path)
    assert not list(tmp_path.iterdir())


def test_files_of_the_user_with_names_like_ours_are_kept(tmp_path):
    for name in (".mam-notes/a", ".mam-draft-mine/a", ".mam-run/a.json", f".mam-{'0' * 16}.lock", "real/.mam-owner"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
        os.utime(tmp_path / name, (1, 1))
    (tmp_path / ".mam-draft-link").symlink_to(tmp_path / "real")
    before = snapshot(tmp_path)
    remove_leftovers(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_large_folder_is_not_listed_for_every_output_but_is_still_cleaned(tmp_path, monkeypatch):
    for number in range(1000):
        (tmp_path / f"{number}.png").touch()
    with another_run(tmp_path):
        remove_leftovers(tmp_path)
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for _ in range(30):
        with scratch_in(tmp_path):
            pass
    assert 1 <= listed.count(tmp_path) <= 3
    assert not list(tmp_path.glob(".mam-*"))


def test_storage_without_locks_works_and_loses_no_temporary_file(tmp_path, monkeypatch):
    def no_locks(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    with claim(tmp_path / "a"), atomic(tmp_path / "a") as temporary:
        temporary.write_text("whole")
        remove_leftovers(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "whole")]


def test_racing_runs_never_share_a_claim_or_remove_each_others_temporary_files(tmp_path):
    holders = []

    def run(number):
        with scratch_in(tmp_path) as scratch:
            (scratch / "output").touch()
            with suppress(BusyError), claim(tmp_path / "a"):
                holders.append(number)
                time.sleep(0.001)
                assert holders == [number]
                holders.clear()
            return (scratch / "output").exists()

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(run, range(120)))
    assert not list(tmp_path.iterdir())
