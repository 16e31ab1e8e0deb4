"""pip keeps any installed release that setup.cfg allows, so it must allow none that is known to fail."""

import configparser

import pytest
from packaging.requirements import Requirement

from .helpers import ROOT


@pytest.mark.parametrize(
    ("package", "failing_release"),
    [
        # These were built for NumPy 1, and cannot be imported beside NumPy 2.
        ("opencv-python-headless", "4.9.0.80"),
        ("scikit-image", "0.22.0"),
        ("scikit-learn", "1.4.0"),
        ("scipy", "1.12.0"),
        ("filelock", "4.0.0"),  # On Python 3.10, its `on_acquired` option needs a package that it does not install.
        ("onnxscript", "0.5.7"),  # It lacks a module that PyTorch's exporter imports.
        ("timm", "1.0.20"),  # It cannot create a ViT on the meta device.
    ],
)
def test_no_extra_allows_a_release_that_is_known_to_fail(package, failing_release):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lines = "\n".join([config["options"]["install_requires"], *config["options.extras_require"].values()])
    requirements = [each for each in map(Requirement, filter(None, lines.splitlines())) if each.name == package]
    assert requirements and not any(failing_release in each.specifier for each in requirements)
