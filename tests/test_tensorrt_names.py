"""Every TensorRT name in our source, held against the real bindings of TensorRT 10, 11 and RTX.

`make bindings` installs those of 10 and 11. They import over stand-ins for TensorRT's libraries, and nothing is run.
"""

import ast
import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import math
import os
import pathlib
import re
import subprocess
import sys

import pytest

from .helpers import ROOT

BINDINGS = ROOT / ".venv/tensorrt-bindings"
VERSIONS = re.search(r"TENSORRT_VERSIONS := (.*)", (ROOT / "Makefile").read_text())[1].split()
SOURCES = [ROOT / "export/plan.py", ROOT / "export/plan_log.py", *(ROOT / "runtime/backends/tensorrt").glob("*.py")]

# The classes whose objects our code handles.
CLASSES = """Builder IBuilderConfig ICudaEngine IExecutionContext ILayer INetworkDefinition IOptimizationProfile
IRuntimeCache IRuntimeConfig ITensor ITimingCache OnnxParser Runtime""".split()

# Used only where `library.rtx` is true.
RTX_ONLY = set(
    """ComputeCapability CudaGraphStrategy DynamicShapesKernelSpecializationStrategy create_runtime_cache
create_runtime_config cuda_graph_strategy deserialize dynamic_shapes_kernel_specialization_strategy
num_compute_capabilities set_compute_capability set_execution_context_allocation_strategy set_runtime_cache""".split()
)

pytest.importorskip("tensorrt_rtx")


def write_stand_ins(folder, major):
    """Libraries of empty functions: those whose addresses the bindings take as they load."""
    functions = ["getNvOnnxParserVersion", "getBuilderPluginRegistry", "getPluginRegistry", "initLibNvInferPlugins"]
    source = "".join(f"void {name}(void) {{}}\n" for name in functions)
    command = ["cc", "-shared", "-nostdlib", "-fPIC", "-x", "c", "-", "-o", folder / "empty.so"]
    subprocess.run(command, input=source, text=True, check=True)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        (folder / f"lib{library}.so.{major}").symlink_to("empty.so")


@pytest.fixture(scope="module")
def names_in(tmp_path_factory):
    """names_in(version or "rtx"): {class: {member: docstring}}, with the module itself as the class ""."""

    @functools.cache
    def read(version):
        module, settings = "tensorrt_rtx", {}
        if version != "rtx":
            if not (BINDINGS / version).is_dir():
                (pytest.fail if os.environ.get("CI") else pytest.skip)("needs `make bindings`")
            module, stand_ins = "tensorrt_bindings", tmp_path_factory.mktemp("libraries")
            write_stand_ins(stand_ins, version.partition(".")[0])
            settings = {"PYTHONPATH": str(BINDINGS / version), "LD_LIBRARY_PATH": str(stand_ins)}
        command = [sys.executable, ROOT / "tests/tensorrt_names.py", module]
        return json.loads(subprocess.check_output(command, env=os.environ | settings))

    return read


@functools.cache
def not_tensorrts():
    """The attributes that our own code defines, and those of the Python objects that these sources use."""
    kinds = [str, list, dict, set, pathlib.Path, re, re.Match, contextlib.ExitStack, functools, math]
    names = {name for kind in (*kinds, importlib, importlib.util, importlib.metadata) for name in dir(kind)}
    for path in (*(ROOT / "runtime").rglob("*.py"), *SOURCES):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                names.add(node.target.id)
            elif (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return names


def accepts(docstring, call):
    """Whether one of the signatures in a docstring takes this call's number of arguments, and its keywords."""
    for signature in re.findall(r"^(?:\d+\. )?\w+\(self(.*)\) ->", docstring, re.MULTILINE):
        parameters = re.split(r", (?=\w+: )", signature)[1:]
        rest = {parameter.partition(":")[0]: " = " in parameter for parameter in parameters[len(call.args) :]}
        given = {keyword.arg for keyword in call.keywords}
        required = {name for name, has_default in rest.items() if not has_default}
        if len(call.args) <= len(parameters) and required <= given <= rest.keys():
            return True
    return False


def faults(source, names, rtx_names):
    """What `source` uses that the bindings with these `names` lack, or take other arguments for."""
    tree, found = ast.parse(source), set()
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        dotted = re.fullmatch(r"(?:[\w.]+\.)?trt\.(?!.*__members__\.)([\w.]+)", ast.unparse(node))
        if names is not rtx_names and RTX_ONLY.intersection(dotted[1].split(".") if dotted else [node.attr]):
            continue
        if dotted:
            owner = dotted[1].rpartition(".")[0]
            exists = node.attr in names.get(owner, {}) or node.attr == "__members__"
            docstrings = [names.get(dotted[1], {}).get("__init__", "")] if exists else []
        else:
            # The source does not say which class an object is of. It is one of those that have this name in RTX.
            owners = [kind for kind in CLASSES if node.attr in rtx_names[kind]]
            if node.attr in not_tensorrts() and not (owners and node in calls):
                continue
            docstrings = [names[kind][node.attr] for kind in owners if node.attr in names.get(kind, {})]
        if not docstrings:
            found.add(f"there is no {node.attr}")
        elif node in calls and not any(accepts(docstring, calls[node]) for docstring in docstrings):
            found.add(f"{node.attr} takes other arguments")
    return found


@pytest.mark.parametrize("version", [*VERSIONS, "rtx"])
def test_every_name_that_we_use_is_in_the_bindings(names_in, version):
    found = {path.name: faults(path.read_text(), names_in(version), names_in("rtx")) for path in SOURCES}
    assert not any(found.values()), found


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("config.set_flag(library.trt.BuilderFlag.FP16)", "there is no FP16"),  # TensorRT 11 dropped it.
        ("context.execute_async_v2(bindings, stream)", "there is no execute_async_v2"),
        ("config.max_workspace_size = 1", "there is no max_workspace_size"),
        ("context.set_device_memory(address)", "set_device_memory takes other arguments"),
        ("trt.OnnxParser(network)", "OnnxParser takes other arguments"),
    ],
)
def test_a_wrong_name_or_call_is_noticed(names_in, code, fault):
    assert faults(code, names_in(VERSIONS[-1]), names_in("rtx")) == {fault}


def test_no_other_source_reaches_into_tensorrt(names_in):
    """But for the runtime that the benchmark hands to Polygraphy."""
    others = [path for package in ("runtime", "export", "benchmarks") for path in (ROOT / package).rglob("*.py")]
    used = {
        name for path in set(others) - set(SOURCES) for name in re.findall(r"\w\.trt\.([A-Z]\w+)", path.read_text())
    }
    assert used == {"Runtime"}
