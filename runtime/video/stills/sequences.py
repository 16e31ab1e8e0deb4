"""Telling the frames of a video from photos that only share a folder."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...images import resize
from ...scenes import is_cut
from ..fast_motion import is_only_motion
from .reader import Facts, facts_of, read_still

SAMPLED_PAIRS = 12
_SIDE = 256


def is_sequence(files: Sequence[Path], video_wanted: bool = False) -> bool:
    """Frames are numbered, have one size, do not come straight from a camera, and mostly look like their neighbours.

    If `video_wanted`, one size is enough. Files that cannot be read do not count: they fail when their turn comes.
    """
    facts: dict[Path, Facts] = {}
    for path in filter(Path.is_file, files):
        with suppress(InputError, OSError):
            facts[path] = fact = facts_of(path)
            if fact.size != next(iter(facts.values())).size:
                return False
            if not video_wanted and (fact.from_camera or not re.search(r"\d", path.stem)):
                return False
    if video_wanted or not facts:
        return True
    readable, cuts = list(facts), []
    for index in np.linspace(0, len(readable) - 2, min(len(readable) - 1, SAMPLED_PAIRS)).round().astype(int):
        with suppress(InputError, OSError):
            pair = [resize(read_still(path), _SIDE, _SIDE) for path in readable[index : index + 2]]
            cuts.append(is_cut(*pair) and not is_only_motion(*pair))
    return 2 * sum(cuts) < len(cuts)
