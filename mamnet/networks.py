"""The networks by name."""

from .base import Network
from .lite.network import Lite
from .network import MMN


def untrained(name: str, backbone: str, motion: bool = False) -> Network:
    """The network that an engine's description names. Lite has only one backbone."""
    return Lite(motion) if name == Lite.name else MMN(backbone, motion)
