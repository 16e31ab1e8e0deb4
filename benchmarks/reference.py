"""The reference network where an engine is expected."""

from torch import Tensor, nn

from mamnet.network import MMN


class Reference(nn.Module):
    """The reference network with an engine's inputs and outputs."""

    def __init__(self, network: MMN) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.network(clips.type_as(self.network.saliency_head.out.weight)).float()
        return maps, maps.mean(-1).flatten(1)
