"""For each earlier release, an archive of files that it wrote and of its manual. make.py writes the archives."""

import tarfile
from pathlib import Path

VERSIONS = ["0.1.0", "0.2.0"]


def unpacked(once, version):
    """The folder with this release's files. `once` is the fixture of that name."""

    def unpack(folder):
        with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), copybufsize=2**20) as archive:
            archive.extractall(folder, filter="data")

    return once(f"release-{version}", unpack)
