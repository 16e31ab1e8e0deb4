"""The deployment form of the paper's network."""

import torch
from torch import Tensor, nn

from mamnet.folding import fold_batch_norm
from mamnet.network import KEY, MMN, VALUE, WIDTH, DecoderStage, Features, neighbours
from mamnet.resize_conv import STRIDES
from runtime.clips import CLIP_FRAMES

from .common import Deployed, RowNormalise
from .paper_parts import MixedHead, PairedStage, for_each_frame, stack_convs

# For each --share-deep, the frames that run the deep layers.
KEY_FRAMES = {2: slice(1, 3), 4: slice(1, 2)}


class _Shared(Deployed):
    """What the clip network and the stream network share."""

    def __init__(self, network: MMN, size: int, motion: bool, one_deep: bool = False) -> None:
        super().__init__()
        self.size = size
        self.net = net = fold_batch_norm(network)
        astm, resnet = net.astm, net.encoder.resnet
        resnet.add_module("normalise", RowNormalise(resnet.normalise, size))
        self.key_value = stack_convs([astm.query.key, astm.query.value, astm.memory.key, astm.memory.value])
        self.saliency_head = MixedHead(net.saliency_head, size)
        self.motion_head = MixedHead(net.motion_head, size) if motion and net.motion_head else None
        stages = [stage for stage in net.decoder if isinstance(stage, DecoderStage)]
        # With one deep frame, the whole first stage and the temporal chain are the same for all frames of a clip.
        net.decoder = nn.ModuleList(
            PairedStage(s, one_deep and i == 1, one_deep and i > 0) for i, s in enumerate(stages)
        )
        del astm.query, astm.memory, net.saliency_head, net.motion_head
        self.requires_grad_(False).eval()

    def shallow(self, clips: Tensor) -> tuple[list[Tensor], Tensor]:
        """r2, r3 and res3."""
        res2, res3 = self.net.encoder.resnet.shallow(clips)
        return [self.net.encoder.reduce[0](res2), self.net.encoder.reduce[1](res3)], res3

    def deep(self, res3: Tensor) -> list[Tensor]:
        """r4, r5, query and memory."""
        res4, res5 = self.net.encoder.resnet.deep(res3)
        reduce = self.net.encoder.reduce
        return [reduce[2](res4), reduce[3](res5), *self.key_value(res5).split(KEY + VALUE, 1)]


class PaperClips(_Shared):
    """uint8 RGB (B, 4, S, S, 3) -> saliency (B, 4, S, S), perhaps motion (B, 3, S, S), and check."""

    def __init__(self, network: MMN, size: int, motion: bool = False, share_deep: int = 1) -> None:
        super().__init__(network, size, motion, one_deep=share_deep == 4)
        self.share_deep = share_deep
        before, after = neighbours(CLIP_FRAMES)
        pairs = [t + step for t in range(CLIP_FRAMES - 1) for step in (0, 1)]
        for name, order in {"before": before, "after": after, "pairs": pairs, "nearest": [0, 0, 1, 1]}.items():
            self.register_buffer(name, torch.tensor(order), persistent=False)

    def take(self, x: Tensor, order: str, frames: int = CLIP_FRAMES) -> Tensor:
        """Reorder the frames within each clip."""
        x = x.permute(0, 2, 3, 1)  # The order in which the libraries store it, so that whole frames are copied.
        x = x.reshape(-1, frames, *x.shape[1:]).index_select(1, self.get_buffer(order)).reshape(-1, *x.shape[1:])
        return x.permute(0, 3, 1, 2)

    def forward(self, clips: Tensor) -> tuple[Tensor, ...]:
        size = self.size
        shallow, res3 = self.shallow(clips)
        if chosen := KEY_FRAMES.get(self.share_deep):
            res3 = res3.reshape(-1, CLIP_FRAMES, *res3.shape[1:])[:, chosen].reshape(-1, *res3.shape[1:])
        r4, r5, query, memory = (self.take(x, "nearest", 2) if self.share_deep == 2 else x for x in self.deep(res3))

        def features(side: str) -> Features:
            deep = [x if self.share_deep == 4 else self.take(x, side) for x in (r4, memory)]
            return Features([*(self.take(level, side) for level in shallow), deep[0]], deep[1])

        pyramid = self.net.decode([*shallow, r4, r5], query, features("before"), features("after"))
        if self.share_deep == 4:
            pyramid[-1] = for_each_frame(pyramid[-1])
        logits = [self.saliency_head(pyramid).reshape(-1, CLIP_FRAMES, size, size)]
        if self.motion_head:
            pairs = [self.take(level, "pairs").reshape(-1, 2 * WIDTH, *level.shape[2:]) for level in pyramid]
            logits.append(self.motion_head(pairs).reshape(-1, CLIP_FRAMES - 1, size, size))
        return self.finish(logits)


class PaperStream(_Shared):
    """Frame t, with the states of frames t-2 and t-1 -> saliency of frame t-1, check, and the state of frame t.

    With a motion head, the state of frame t also holds the decoder's outputs for frame t-1, and the motion map
    is that from frame t-2 to t-1.
    """

    def __init__(self, network: MMN, size: int, motion: bool = False) -> None:
        super().__init__(network, size, motion)
        parts = [(WIDTH, 4), (WIDTH, 8), (WIDTH, 16), (WIDTH, 32), (KEY + VALUE, 32), (KEY + VALUE, 32)]
        parts += [(WIDTH, stride) for stride in STRIDES if motion]
        self.state_shapes = [(1, channels, size // stride, size // stride) for channels, stride in parts]

    def forward(self, frame: Tensor, before: Tensor, current: Tensor) -> tuple[Tensor, ...]:
        shallow, res3 = self.shallow(frame)
        new, old, own = shallow + self.deep(res3), self.unpack(before), self.unpack(current)
        pyramid = self.net.decode(own[:4], own[4], Features(old[:3], old[5]), Features(new[:3], new[5]))
        logits = [self.saliency_head(pyramid)]
        if self.motion_head:
            logits.append(self.motion_head([torch.cat(pair, 1) for pair in zip(own[6:], pyramid, strict=True)]))
            new += pyramid
        return *self.finish([x.reshape(1, 1, self.size, self.size) for x in logits]), self.pack(new)
