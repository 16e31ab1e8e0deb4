"""From a reference network to its deployment form."""

from mamnet.base import Network
from mamnet.lite.network import Lite
from mamnet.network import MMN

from .forms.common import Deployed
from .forms.lite import LiteClips, LiteStream
from .forms.paper import PaperClips, PaperStream


def deploy(network: Network, size: int, motion: bool = False, stream: bool = False, share_deep: int = 1) -> Deployed:
    if isinstance(network, Lite):
        return LiteStream(network, size, motion) if stream else LiteClips(network, size, motion)
    assert isinstance(network, MMN)
    return PaperStream(network, size, motion) if stream else PaperClips(network, size, motion, share_deep)
