"""Finding the weights among whatever else a training script saved."""

import logging
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from runtime.errors import InputError

from .authors_keys import FIRST_KEY
from .tensor_files import Ignored, pickled_code_error

State = dict[str, Tensor]

LITE_KEY = "lite_format"
DEEPEST = 4  # Levels of nested dictionaries and lists in which weights are looked for.

_PREFERRED = ("model_state_dict", "state_dict", "model")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher)(?![a-z])", re.IGNORECASE)
_WRAPPER_MODULES = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # DataParallel's and torch.compile's.


class _Found(NamedTuple):
    """Tensors, and the keys and the prefix under which they lay."""

    place: tuple[str, ...]
    state: State


def unwrap(content: object, path: Path) -> State:
    """The tensors of one of our networks, out of any wrapper or prefix. If there is none, those of any state dict."""
    dictionaries = list(_dictionaries(content, ()))
    networks = [network for found in dictionaries for network in _networks(found)]
    if not (candidates := sorted(networks or dictionaries, key=_rank)):
        values = content.values() if isinstance(content, Mapping) else [content]
        if any(isinstance(value, Ignored) for value in values):
            raise pickled_code_error(path, "whole objects, and no state dict")
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    if len(networks) > 1:
        taken, *others = (repr("/".join(found.place)) if found.place else "the top level" for found in candidates)
        logging.getLogger(__name__).warning(
            "%s holds several networks. Taking the one under %s, and not %s. To use another, save it by itself.",
            *(path, taken, " or ".join(others)),
        )
    return candidates[0].state if networks else _without_prefix(candidates[0].state, "")


def _dictionaries(content: object, place: tuple[str, ...]) -> Iterator[_Found]:
    """Each dictionary that has tensors in it."""
    if len(place) > DEEPEST or not isinstance(content, Mapping | list | tuple):
        return
    items = list(content.items() if isinstance(content, Mapping) else enumerate(content))
    if tensors := {key: value for key, value in items if isinstance(key, str) and isinstance(value, Tensor)}:
        yield _Found(place, _with_notes(tensors, content))
    for key, value in items:
        yield from _dictionaries(value, (*place, str(key)))


def _networks(found: _Found) -> Iterator[_Found]:
    """The networks in one dictionary, which may have several, each under its own prefix."""
    prefixes = [
        key[: key.rindex(marker.partition(".")[0])]
        for key in found.state
        for marker in (FIRST_KEY, LITE_KEY)
        if f".{_WRAPPER_MODULES.sub('', key)}".endswith(f".{marker}")
    ]
    for prefix in prefixes:
        inner = tuple(other for other in prefixes if other != prefix and other.startswith(prefix))
        own = {key: value for key, value in found.state.items() if key.startswith(prefix) and not key.startswith(inner)}
        yield _Found((*found.place, *filter(None, [prefix])), _without_prefix(_with_notes(own, found.state), prefix))


def _rank(found: _Found) -> tuple[bool, list[int]]:
    """A sort key that puts a model before its moving average, and the usual names before others."""
    usual = [_PREFERRED.index(key) if key in _PREFERRED else len(_PREFERRED) for key in found.place]
    return any(map(_AVERAGED.search, found.place)), usual


def _without_prefix(state: State, prefix: str) -> State:
    return _with_notes({_WRAPPER_MODULES.sub("", key.removeprefix(prefix)): state[key] for key in state}, state)


def notes_on(state: object) -> Mapping[str, Any]:
    """The notes that PyTorch keeps on a state dict. Scripts that copy one often leave None in their place."""
    notes = getattr(state, "_metadata", None)
    return notes if isinstance(notes, Mapping) else {}


def _with_notes(tensors: State, source: object) -> State:
    """`tensors` with the notes on `source`, which a plain copy would lose."""
    state: Any = OrderedDict(tensors)
    state._metadata = notes_on(source)
    return state
