import io
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from mamnet import checkpoint
from mamnet.checkpoint import authors_key
from mamnet.network import MMN
from runtime.spec import Spec

from .golden import seeded

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
BIN = Path(sys.executable).parent
# Each command's name, and its entry point as module:name.
COMMANDS = dict(re.findall(r"(mam-\w+) = (\S+:\w+)", (ROOT / "setup.cfg").read_text()))

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the shared data folder")


def seeded_state(backbone, seed=1, motion=True):
    state = {}
    with torch.device("meta"):
        shapes = {authors_key(k): v.shape for k, v in MMN(backbone, motion).state_dict().items()}
    for key, shape in shapes.items():
        # Damping each block's last layer keeps activations at a trained scale, as bn3 does in the golden files.
        gain = 0.25 if key.endswith("bn2.weight") and backbone in ("resnet18", "resnet34") else 1
        state[key] = torch.from_numpy(np.array(seeded.tensor(seed, key, tuple(shape)) * gain))
    return state


def golden(seed):
    return np.load(Path(seeded.__file__).with_name(f"seed{seed}.npz"))


def kept(maps):
    return np.asarray(maps)[..., seeded.KEPT, :][..., seeded.KEPT]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def reference(ckpt, clips, motion=False):
    network = checkpoint.load(ckpt)
    with torch.no_grad():
        return (network.motion if motion else network)(torch.from_numpy(clips)).numpy()


def ball(t=0, width=96, height=64, seed=0):
    """An RGB frame with a red ball, off centre in both axes, on a smooth background with no red cast. And its mask."""
    rng = np.random.default_rng(seed)
    frame = cv2.resize(rng.integers((20, 90, 60), (80, 220, 220), (3, 4, 3), np.uint8), (width, height))
    mask = np.zeros((height, width), np.uint8)
    cv2.circle(mask, (width // 4 + t % 16 * width // 96, height // 3), min(width, height) // 5, 255, cv2.FILLED)
    frame[mask > 0] = (230, 30, 30)
    return frame, mask


def write_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    rgb = image.ndim == 3 and image.shape[2] == 3
    path.write_bytes(cv2.imencode(path.suffix, image[..., ::-1] if rgb else image)[1].tobytes())


def write_data_set(folder, videos=4, frames=8):
    for video in range(videos):
        for t in range(frames):
            frame, mask = ball(t + 2 * video, seed=video)
            write_image(folder / f"video{video}" / "Imgs" / f"{t:05d}.png", frame)
            write_image(folder / f"video{video}" / "GT_object_level" / f"{t:05d}.png", mask)


def write_toy_engine(path, size=64, gain=0.2):
    import onnx

    spec = Spec(size, motion=True, weights="toy")
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        toy (uint8[1,4,{size},{size},3] clips) => (float[1,4,{size},{size}] saliency, float[1,3,{size},{size}] motion, float[1,{7 * size}] check)
        <float[3] red = {{{gain}, {-gain / 2}, {-gain / 2}}}, float offset = {{{-50 * gain}}},
         int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] three = {{3}}, int64[1] four = {{4}}>
        {{
            pixels = Cast<to = 1>(clips)
            redness = MatMul(pixels, red)
            logits = Add(redness, offset)
            saliency = Sigmoid(logits)
            first = Slice(saliency, zero, three, one)
            second = Slice(saliency, one, four, one)
            change = Sub(first, second)
            motion = Abs(change)
            both = Concat<axis = 1>(logits, motion)
            rows = ReduceMean<keepdims = 0>(both, three)
            check = Flatten(rows)
        }}""")  # noqa: E501
    onnx.helper.set_model_props(model, {"mam_vsod": spec.dumps()})
    onnx.save(model, path)


@dataclass
class Result:
    exit_code: int
    stdout: str
    stderr: str
    output: str  # Both streams, in the order in which they were written.


class _Tee(io.StringIO):
    def __init__(self, copy):
        super().__init__()
        self.copy = copy

    def write(self, text):
        self.copy.write(text)
        return super().write(text)


def invoke(command, *arguments):
    """Run a command in this process, and capture what it prints."""
    output = io.StringIO()
    exit_code = 0
    with redirect_stdout(_Tee(output)) as stdout, redirect_stderr(_Tee(output)) as stderr:
        try:
            command([str(argument) for argument in arguments])
        except SystemExit as stop:
            exit_code = stop.code
    return Result(exit_code, stdout.getvalue(), stderr.getvalue(), output.getvalue())


def fails(command, *arguments):
    """Run a command that must fail with exactly one `error:` line, and return that line."""
    result = invoke(command, *arguments)
    assert result.exit_code in range(1, 6), result.output
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return line


def python(code, *arguments, without=(), **options):
    """Run `code` in a new interpreter in which the modules `without` cannot be imported."""
    block = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
    command = [sys.executable, "-c", block + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
