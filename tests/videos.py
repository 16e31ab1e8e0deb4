"""Making video files with PyAV, and reading them back with other decoders."""

import json
import shutil
import subprocess
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from .helpers import ball

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs FFmpeg's command line tools")


def balls(count=9, **options):
    return [ball(t, **options)[0] for t in range(count)]


def write_video(
    path, frames, codec="libx264", pix_fmt="yuv420p", pts=None, audio=None, setup=None, options=None, **muxer
):
    """`pts` are in milliseconds. `setup` may change the stream before the first frame."""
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
        sound = container.add_stream(audio, 48000, layout="mono") if audio else None
        if setup:
            setup(stream)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgba" if image.shape[2] == 4 else "rgb24")
            frame.pts, frame.time_base = pts[index] if pts else 40 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            tone = (8000 * np.sin(np.arange(1920 * len(frames)) / 20)).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            container.mux(sound.encode(frame) + sound.encode())
    return path


def read_video(path):
    """RGB frames, by OpenCV."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.array(frames)


def read_pngs(folder):
    return np.array([cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in sorted(folder.iterdir())])


def ffmpeg(*arguments):
    return subprocess.run(["ffmpeg", "-v", "error", *map(str, arguments)], capture_output=True, check=True).stdout


def probe(path):
    """Streams, format and each video frame's time."""

    def ask(*arguments):
        command = ["ffprobe", "-v", "error", "-of", "json", *arguments, str(path)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    frames = ask("-select_streams", "v:0", "-show_entries", "frame=best_effort_timestamp_time")["frames"]
    result = ask("-show_streams", "-show_format")
    streams = {stream["codec_type"]: stream for stream in result["streams"]}
    return streams | {"format": result["format"], "times": [float(f["best_effort_timestamp_time"]) for f in frames]}


def sound(path):
    return np.frombuffer(ffmpeg("-i", path, "-vn", "-ac", 1, "-ar", 48000, "-f", "s16le", "-"), np.int16)
