"""The reference network where an engine is expected."""

from torch import Tensor, nn

from mamnet.base import Network


class ReferenceModule(nn.Module):
    """The reference network with an engine's inputs and outputs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.network(clips.type_as(next(self.network.parameters()))).float()
        return maps, maps.mean(-1).flatten(1)
