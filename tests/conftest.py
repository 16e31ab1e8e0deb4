import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from export.options import Options
from export.pipeline import export_model
from runtime.backends import onnxruntime, openvino
from runtime.cuda.driver import has_gpu

from . import helpers
from .golden import seeded
from .seeded_lite import seeded_lite_state


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
        for module in (onnxruntime.sessions, openvino):
            module.usable_cores = lambda: 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """once(name, make): a folder that `make` fills once for the whole run, however many workers there are."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get(name, make):
        folder = root / f"once-{name}"
        with FileLock(f"{folder}.lock"):
            if not Path(f"{folder}.done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                make(folder)
                Path(f"{folder}.done").touch()
        return folder

    return get


@pytest.fixture(scope="session", autouse=True)
def private_cache(once):
    """One for all workers, since an export leaves in it where its checkpoint is."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(once("cache", lambda folder: None))


@pytest.fixture(scope="session")
def golden_ckpt(once):
    def get(seed):
        def make(folder):
            torch.save({key: torch.from_numpy(value) for key, value in seeded.weights(seed).items()}, folder / "g.pth")

        return once(f"golden{seed}", make) / "g.pth"

    return get


@pytest.fixture(scope="session")
def small_ckpt(once):
    """A seeded ResNet-18 network with a motion head."""
    return (
        once("small", lambda folder: torch.save(helpers.seeded_state("resnet18"), folder / "small.pth")) / "small.pth"
    )


@pytest.fixture(scope="session")
def lite_ckpt(once):
    """A seeded lite network with a motion head."""
    return once("lite", lambda folder: torch.save(seeded_lite_state(), folder / "lite.pth")) / "lite.pth"


@pytest.fixture(scope="session")
def exported(once, small_ckpt):
    """exported(**options): the folder of an export, by default of the small network at size 64, as ONNX."""

    def get(**options):
        name = hashlib.sha256(repr(sorted(options.items())).encode()).hexdigest()[:12]
        settings = {"ckpt": small_ckpt, "size": 64, "backend": "onnx"} | options
        return once(f"export-{name}", lambda folder: export_model(Options(out=folder, **settings)))

    return get


@pytest.fixture(scope="session")
def toy(once):
    """An engine file whose map is each pixel's redness."""
    return once("toy", lambda folder: helpers.write_toy_engine(folder / "toy.onnx")) / "toy.onnx"


@pytest.fixture(scope="session")
def data_set(once):
    """Four labelled videos of a red ball, in the authors' layout."""
    return once("data", helpers.write_data_set)
