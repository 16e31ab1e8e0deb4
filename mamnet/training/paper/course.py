"""How the paper's network is trained."""

from rich.progress import Progress

from ...network import MMN
from ..corpus import Corpus
from ..ranks import Ranks
from ..recipe import RECIPES, Settings, Stage
from .batches import PaperBatches
from .objective import PaperObjective


class PaperCourse:
    cache_bytes_per_frame = 0

    def __init__(self, network: MMN, settings: Settings, ranks: Ranks) -> None:
        self.network, self.settings, self.ranks = network, settings, ranks
        self.recipe, self.stages = RECIPES[settings.recipe], settings.stages()
        self.lr = settings.lr or self.recipe.lr

    def prepare(self, corpus: Corpus, bar: Progress) -> None:
        """Nothing is computed ahead."""

    def batches(self, corpus: Corpus, stage: Stage, seed: tuple[int, ...]) -> PaperBatches:
        size = self.settings.size_of(stage)
        return PaperBatches(corpus, stage, size, self.recipe.quick, seed, self.ranks.rank, self.ranks.count)

    def objective(self, stage: Stage) -> PaperObjective:
        if self.network.motion_head:
            self.network.motion_head.requires_grad_(stage.frames > 1)
        return PaperObjective(self.network, self.settings.size_of(stage), stage.stride, self.settings.freeze_backbone)
