"""Builds a network's deployment form: the PyTorch module that is exported in the network's place.

The form has an engine's inputs and outputs, and some of its parts are rewritten to do less work.
"""

from mamnet.base import Network
from mamnet.lite.network import Lite
from mamnet.network import MMN

from .common import Deployed
from .lite import LiteClips, LiteStream
from .paper import PaperClips, PaperStream


def deploy(network: Network, size: int, motion: bool = False, stream: bool = False, share_deep: int = 1) -> Deployed:
    """Return the deployment form of a network. The network itself is not modified.

    Args:
        network: The network with its trained weights.
        size: The width and height of the square input frames, in pixels.
        motion: Whether the form also returns the motion head's maps.
        stream: Whether the form takes one frame and a state at a time, rather than clips.
        share_deep: How many frames of a clip share one pass through the deep ResNet layers: 1, 2 or 4. Above 1, the
            maps are approximate. It is ignored for lite, and with `stream`.
    """
    if isinstance(network, Lite):
        return LiteStream(network, size, motion) if stream else LiteClips(network, size, motion)
    assert isinstance(network, MMN)
    return PaperStream(network, size, motion) if stream else PaperClips(network, size, motion, share_deep)
