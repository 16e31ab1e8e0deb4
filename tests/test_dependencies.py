"""setup.cfg declares each package that the code imports, in the extra that needs it, and no others."""

import ast
import configparser
import sys

import pytest
from packaging.requirements import Requirement

from .helpers import ROOT

# Modules whose package has another name.
PACKAGE_OF = {
    "PIL": "pillow",
    "cuda.bindings": "cuda-bindings",
    "cuda.core": "cuda-core",
    "cuda.pathfinder": "cuda-pathfinder",
    "cv2": "opencv-python-headless",
    "google": "protobuf",
    "py_sod_metrics": "pysodmetrics",
    "skimage": "scikit-image",
    "torch.utils.tensorboard": "tensorboard",
}

# The code under each path must run with any one of its lists of extras. A file goes by the longest path that fits.
INSTALLS = {
    "runtime": [""],
    "runtime/backends/onnxruntime": ["cpu", "gpu"],
    "runtime/backends/openvino": ["cpu"],
    "runtime/backends/pytorch": ["torch"],
    "runtime/cuda": ["cuda12", "cuda13"],
    "runtime/cuda/resize.py": ["torch"],
    "runtime/resizing.py": ["torch"],
    "runtime/video/batches/cluster.py": ["ray"],
    "mamnet": ["export", "train"],
    "mamnet/training": ["train"],
    **{f"mamnet/{name}.py": ["eval"] for name in ("datasets", "labels", "metrics")},
    **{package: ["export,cpu", "export,gpu"] for package in ("calibration", "export", "benchmarks")},
    "export/polygraphy_setup.py": ["export,cuda12", "export,cuda13"],
    **{folder: ["cpu,rtx,export,eval,train,ray,dev"] for folder in ("examples", "tests", "tools")},
}

# Declared, though no line of ours imports them by name.
USED_OTHERWISE = {
    "onnxscript",  # By PyTorch's exporter.
    "tensorrt-cu13",  # runtime/backends/tensorrt/libraries.py takes the module's name from a table.
    *("build", "mypy", "pytest-xdist", "ruff", "setuptools"),  # Run as programs.
}
IF_PRESENT = {"cupy"}  # A test that is skipped without it.


def declared(extras):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    section = config["options.extras_require"]
    lists = [section[extra] for extra in (section if extras == "all" else filter(None, extras.split(",")))]
    lines = "\n".join([config["options"]["install_requires"], *lists]).splitlines()
    return [Requirement(line) for line in lines if line]


def names_in(extras):
    return {requirement.name.removesuffix("-gpu") for requirement in declared(extras)}


def modules_in(code):
    """Also those that are imported within a function, or by `require`."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("require", "pytest.importorskip"):
            yield from (name.value for name in node.args[:1] if isinstance(name, ast.Constant))


def packages_in(path):
    found = set()
    for module in modules_in(path.read_text(encoding="utf-8")):
        top = module.partition(".")[0]
        if top not in sys.stdlib_module_names and top not in INSTALLS:
            renamed = (package for name, package in PACKAGE_OF.items() if f"{module}.".startswith(f"{name}."))
            found.add(next(renamed, top.replace("_", "-")))
    return found - IF_PRESENT


@pytest.fixture(scope="module")
def imported():
    files = (path for folder in INSTALLS if "/" not in folder for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT): packages_in(path) for path in files}


def test_each_import_is_declared_in_the_extras_that_need_it(imported):
    missing = [
        (str(path), extras, lacking)
        for path, packages in imported.items()
        for extras in INSTALLS[max(filter(path.is_relative_to, INSTALLS), key=len)]
        if (lacking := packages - names_in(extras))
    ]
    assert not missing


def test_nothing_is_declared_that_is_not_used(imported):
    assert names_in("all") - set().union(*imported.values()) == USED_OTHERWISE
    shipped = [packages for path, packages in imported.items() if path.parts[0] not in ("examples", "tests", "tools")]
    unused = names_in("cpu,gpu,cuda12,export,train,ray") - set().union(*shipped)
    assert unused == {"onnxscript", "tensorrt-rtx"}


@pytest.mark.parametrize("name", ["av", "pysodmetrics", "ray", "timm", "torch"])
def test_a_package_whose_insides_we_use_has_an_upper_bound(name):
    (bounds,) = {requirement.specifier for requirement in declared("all") if requirement.name == name}
    assert "<" in {bound.operator for bound in bounds}


@pytest.mark.parametrize(("name", "last"), [("av", "17.1.0"), ("onnxruntime", "1.23.2"), ("openvino", "2026.4.1")])
def test_the_cpu_extra_admits_the_last_release_for_python_3_10(name, last):
    (requirement,) = [requirement for requirement in declared("cpu") if requirement.name == name]
    assert last in requirement.specifier
