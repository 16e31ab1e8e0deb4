"""Making video files with PyAV, and reading them back with other decoders."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from .helpers import ball

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs FFmpeg's command line tools")
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def balls(count=9, **options):
    return [ball(t, **options)[0] for t in range(count)]


def write_video(
    path, frames, codec="libx264", pix_fmt="yuv420p", pts=None, audio=None, setup=None, options=None, **muxer
):
    """Encode RGB or RGBA `frames`. `pts` are in milliseconds. `setup` may change the stream before the first frame."""
    with av.open(f"file:{path}", "w", options=muxer) as container:
        container.metadata.update(location="+48.8577+002.2950/", title="private")
        stream = container.add_stream(
            codec,
            25,
            options
            or {
                "crf": "8",
                "preset": "veryfast",
            }
            | ({"qmax": "2"} if codec == "mjpeg" else {}),
        )
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pix_fmt
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        audio_stream = container.add_stream(audio, 48000, layout="mono") if audio else None
        if setup:
            setup(stream)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgba" if image.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = pts[index] if pts else 40 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_stream:
            tone = (8000 * np.sin(np.arange(1920 * len(frames)) / 20)).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            container.mux(audio_stream.encode(frame) + audio_stream.encode())
    return path


def read_video(path):
    """Return the RGB frames as OpenCV decodes them."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames)


def read_pngs(folder):
    return np.array([cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in sorted(folder.iterdir())])


def ffmpeg(*arguments):
    return subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], capture_output=True, check=True).stdout


def probe(path):
    """Return what ffprobe says about the streams, the format and each video frame's time."""

    def ask(*arguments):
        command = ["ffprobe", "-v", "error", "-of", "json", *arguments, str(path)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    frames = ask("-select_streams", "v:0", "-show_entries", "frame=best_effort_timestamp_time")["frames"]
    result = ask("-show_streams", "-show_format")
    streams = {stream["codec_type"]: stream for stream in result["streams"]}
    return streams | {"format": result["format"], "times": [float(f["best_effort_timestamp_time"]) for f in frames]}


def read_audio(path):
    return np.frombuffer(ffmpeg("-i", path, "-vn", "-ac", 1, "-ar", 48000, "-f", "s16le", "-"), np.int16)


def synthetic(path, *options, seconds=2, tone="r=48000"):
    """Write a test pattern at 10 frames a second, with a tone unless `tone` is None. `options` are FFmpeg's."""
    sine = ["-f", "lavfi", "-i", f"sine=d={seconds}:{tone}"] if tone else []
    ffmpeg(
        "-f", "lavfi", "-i", f"testsrc2=s=96x64:r=10:d={seconds}", *sine, "-pix_fmt", "yuv420p", *options, "-y", path
    )
    return path


@contextmanager
def serving(content, stall=False, header=None):
    """Yield the port of a loopback server that sends `content` once, and then hangs up or stalls as a camera may.

    With a `header`, the server speaks HTTP.
    """
    done = threading.Event()

    def serve():
        with suppress(OSError), server.accept()[0] as connection:
            if header is not None:
                connection.recv(4096)
                connection.sendall(f"HTTP/1.1 200 OK\r\n{header}Connection: close\r\n\r\n".encode())
            connection.sendall(content)
            done.wait(120 if stall else 0)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        try:
            yield server.getsockname()[1]
        finally:
            done.set()


@contextmanager
def piped(path):
    """Yield the path of a named pipe that delivers the file's content once."""

    def send():
        with suppress(BrokenPipeError):
            pipe.write_bytes(path.read_bytes())

    pipe = path.with_name("pipe")
    os.mkfifo(pipe)
    threading.Thread(target=send, daemon=True).start()
    yield pipe
    pipe.unlink()
