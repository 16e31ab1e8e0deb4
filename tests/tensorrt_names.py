"""Prints the names in one build of TensorRT's Python bindings, as JSON. It needs no GPU.

Usage: python tests/tensorrt_names.py MODULE
"""

import importlib
import json
import os
import sys


def members(owner):
    """Each public name with its docstring, which for a method holds its signatures."""
    return {name: str(getattr(owner, name).__doc__) for name in dir(owner) if not name.startswith("_")}


def classes(owner, prefix=""):
    for name, member in vars(owner).items():
        if isinstance(member, type) and not name.startswith("_"):
            yield prefix + name, member
            if not prefix:
                yield from classes(member, f"{name}.")


sys.setdlopenflags(os.RTLD_LAZY)  # Their other calls into TensorRT's libraries are then never looked up.
module = importlib.import_module(sys.argv[1])
names = {name: members(kind) | {"__init__": str(kind.__init__.__doc__)} for name, kind in classes(module)}
json.dump({"": dict.fromkeys(dir(module), ""), **names}, sys.stdout)
