"""No password, no hidden colour and no other file's content reaches a message or an output."""

import re
import subprocess
import sys
import traceback
from http.client import HTTPConnection
from pathlib import Path

import cv2
import numpy as np
import pytest

from runtime import Engine, InputError
from runtime.backends.cpu import CpuRunner
from runtime.cli import main
from runtime.spec import Spec
from runtime.video.batch import process_all
from runtime.video.job import process
from runtime.video.reading.locations import display_name, stem_of
from runtime.video.reading.source import Source
from runtime.video.settings import Settings

from .helpers import ROOT, fails, invoke, noise, snapshot, write_image
from .videos import balls, serving, write_video


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("tcp://127.0.0.1:9", "tcp://127.0.0.1:9/..."),
        ("rtsp://admin:hun@ter2@[::1]:554/live/main.sdp?a=hunter2", "rtsp://[::1]:554/..."),
        ("http://127.0.0.1/hls/hunter2.m3u8#hunter2", "http://127.0.0.1/..."),
        ("http://hunter2.localhost/cam.ts?user=me@example.org&p=hunter2", "http://..."),
        ("http://127.0.0.1.hunter2.localhost/a.ts", "http://..."),
        ("rtmp://127.0.0.1/live/a pw=hunter2", "rtmp://127.0.0.1/..."),
        ("rtsp://admin:a@127.0.0.2/b@127.0.0.1/main.sdp", "rtsp://..."),
        ("rtsp://admin:2222#b@localhost/main.sdp", "rtsp://..."),
        (str(Path("rtsp://admin:hunter2@127.0.0.1/1")), "rtsp://127.0.0.1/..."),
        (" cache:http://admin:hunter2@localhost/1", "cache:http://..."),
    ],
)
def test_only_a_urls_scheme_and_numeric_address_are_shown(url, shown):
    assert re.fullmatch(re.escape(shown) + "[0-9a-f]{8}", display_name(url))
    assert re.findall(r"\w+", stem_of(url)) == re.findall(r"\w+", display_name(url))


def test_urls_that_differ_only_in_their_key_get_different_names_that_never_change():
    stems = [stem_of(f"rtmp://127.0.0.1/live/{key}") for key in "ab"]
    assert stems == ["rtmp-127-0-0-1-5e7245ca", "rtmp-127-0-0-1-2793b5ef"]


def test_a_password_reaches_no_message_name_or_record(toy, tmp_path):
    video, out, password = write_video(tmp_path / "a.ts", balls()), tmp_path / "out", "hunter2"
    content, length = video.read_bytes(), f"Content-Length: {video.stat().st_size}\r\n"
    with serving(content, header=length) as one, serving(content, header=length) as other:
        urls = [
            f"http://127.0.0.1:{port}/{password}/{password}.ts?user=me@example.org&pw={password}"
            for port in (one, other)
        ]
        result = invoke(main, *urls, "--engine", toy, "-o", f"{out}/")
    assert "2 done" in result.stderr
    exposed = [result.stderr, snapshot(out)]
    with serving(b"junk", header="") as port:
        exposed += list(process_all([f"http://127.0.0.1:{port}/pw={password}"], out, toy))
    with serving(b"junk", header="") as port, pytest.raises(InputError) as caught:
        Source(f"http://127.0.0.1:{port}/pw={password}")
    exposed += traceback.format_exception(caught.value)
    exposed.append(
        fails(main, video, "--engine", toy, "-o", out / "b.mp4", "--mode", "replace", "--background", urls[0])
    )
    assert password not in repr(exposed)


@pytest.mark.parametrize("mode", ["cutout", "replace"])
@pytest.mark.parametrize(("level", "is_kept"), [(0.01, False), (0.1, False), (0.2, True)])
def test_what_is_too_faint_to_see_leaves_no_trace(tmp_path, mode, level, is_kept):
    maps = {"saliency": np.full((1, 4, 32, 32), level, np.float32), "check": np.zeros((1, 128), np.float32)}
    write_image(tmp_path / "a.png", noise(48, 64))
    with Engine(CpuRunner(Spec(32), "flat", lambda inputs: maps)) as engine:
        process(tmp_path / "a.png", tmp_path / "b.png", engine, Settings(mode))
    result = cv2.imread(str(tmp_path / "b.png"), cv2.IMREAD_UNCHANGED)
    assert (result != result[0, 0]).any() == is_kept


@pytest.mark.parametrize("name", ["a.mp4", "a.png", "a"])
@pytest.mark.parametrize("sniffed", [True, False])
@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile s.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:0.36,\ns.ts\n#EXT-X-ENDLIST\n"],
)
def test_a_playlist_is_followed_only_if_its_name_says_that_it_is_one(tmp_path, monkeypatch, name, sniffed, text):
    write_video(tmp_path / "s.ts", balls())
    named_playlist = tmp_path / ("a.m3u8" if text.startswith("#") else "a.ffconcat")
    for path in (tmp_path / name, named_playlist):
        path.write_text(text)
    if not sniffed:  # The first bytes only improve the message. FFmpeg itself must refuse too.
        monkeypatch.setattr("runtime.video.reading.containers._PLAYLIST_SIGNATURES", ())
    with pytest.raises(InputError), Source(str(tmp_path / name)) as source:
        next(source.frames())
    with Source(str(named_playlist)) as source:
        assert len(list(source.frames())) == 9


def test_the_web_example_refuses_past_its_limits_and_goes_on(toy):
    def png(*shape):
        return cv2.imencode(".png", np.zeros(shape, np.uint8), [cv2.IMWRITE_PNG_BILEVEL, 1])[1].tobytes()

    def post(body, length=None):
        connection = HTTPConnection(address, timeout=60)
        connection.request("POST", "/", body, {"Content-Length": length or len(body)})
        with connection.getresponse() as reply:
            return reply.status

    command = [sys.executable, ROOT / "examples/web_server.py", toy, "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip().removeprefix("http://")
            assert [post(b"", length) for length in ("abc", "-1", "9" * 5000, "20000001")] == [411, 411, 413, 413]
            assert list(map(post, (png(5001, 5000), png(1, 20000), b"junk", png(40, 60)))) == [413, 413, 400, 200]
        finally:
            server.kill()
