"""The deployment form of the paper's network. `mamnet.network` explains the names of the features, such as r2."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mamnet.network import KEY, MMN, VALUE, WIDTH, DecoderStage, Features, Head, fold_batch_norm, neighbours, resize
from mamnet.resize_conv import BLOCK, STRIDES, ResizeConv, add_border, from_each_edge, kernels_of
from runtime.clips import CLIP_FRAMES

from .common import Deployed, RowNormalise

# For each value of --share-deep, the frames of a clip that run through the deep ResNet layers.
KEY_FRAMES = {2: slice(1, 3), 4: slice(1, 2)}


class _PaperForm(Deployed):
    """The layers that clip and stream engines have in common. `single_key_frame` is for --share-deep 4."""

    def __init__(self, network: MMN, size: int, motion: bool, single_key_frame: bool = False) -> None:
        super().__init__()
        self.size = size
        self.net = net = fold_batch_norm(network)
        astm, resnet = net.astm, net.encoder.resnet
        resnet.add_module("normalise", RowNormalise(resnet.normalise, size))
        self.key_value = _stack_convs([astm.query.key, astm.query.value, astm.memory.key, astm.memory.value])
        self.saliency_head = LowResolutionHead(net.saliency_head, size)
        self.motion_head = LowResolutionHead(net.motion_head, size) if motion and net.motion_head else None
        stages = [stage for stage in net.decoder if isinstance(stage, DecoderStage)]
        # With `single_key_frame`, the whole first stage and the temporal branch are the same for all frames of a clip.
        net.decoder = nn.ModuleList(
            FusedStage(stage, d_per_clip=single_key_frame and index == 1, m_per_clip=single_key_frame and index > 0)
            for index, stage in enumerate(stages)
        )
        del astm.query, astm.memory, net.saliency_head, net.motion_head
        self.requires_grad_(False).eval()

    def shallow(self, clips: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return [r2, r3], and res3 for `deep`."""
        res2, res3 = self.net.encoder.resnet.shallow(clips)
        return [self.net.encoder.reduce[0](res2), self.net.encoder.reduce[1](res3)], res3

    def deep(self, res3: Tensor) -> list[Tensor]:
        """Return r4, r5, and the attention's query and memory."""
        res4, res5 = self.net.encoder.resnet.deep(res3)
        reduce = self.net.encoder.reduce
        return [reduce[2](res4), reduce[3](res5), *self.key_value(res5).split(KEY + VALUE, 1)]


class PaperClips(_PaperForm):
    """uint8 RGB (B, 4, S, S, 3) -> saliency (B, 4, S, S), optionally motion (B, 3, S, S), and check."""

    def __init__(self, network: MMN, size: int, motion: bool = False, share_deep: int = 1) -> None:
        super().__init__(network, size, motion, single_key_frame=share_deep == 4)
        self.share_deep = share_deep
        before, after = neighbours(CLIP_FRAMES)
        pairs = [t + step for t in range(CLIP_FRAMES - 1) for step in (0, 1)]
        for name, order in {"before": before, "after": after, "pairs": pairs, "nearest": [0, 0, 1, 1]}.items():
            self.register_buffer(name, torch.tensor(order), persistent=False)

    def take(self, x: Tensor, order: str, frames: int = CLIP_FRAMES) -> Tensor:
        """Gather frames within each clip of `frames` frames, by the indices in the buffer named `order`."""
        x = x.permute(0, 2, 3, 1)  # Inference libraries store channels last, so the gather then copies whole frames.
        x = x.reshape(-1, frames, *x.shape[1:]).index_select(1, self.get_buffer(order)).reshape(-1, *x.shape[1:])
        return x.permute(0, 3, 1, 2)

    def forward(self, clips: Tensor) -> tuple[Tensor, ...]:
        size = self.size
        shallow, res3 = self.shallow(clips)
        if self.share_deep > 1:
            chosen = KEY_FRAMES[self.share_deep]
            res3 = res3.reshape(-1, CLIP_FRAMES, *res3.shape[1:])[:, chosen].reshape(-1, *res3.shape[1:])
        r4, r5, query, memory = (self.take(x, "nearest", 2) if self.share_deep == 2 else x for x in self.deep(res3))

        def features(side: str) -> Features:
            deep = [x if self.share_deep == 4 else self.take(x, side) for x in (r4, memory)]
            return Features([*(self.take(level, side) for level in shallow), deep[0]], deep[1])

        pyramid = self.net.decode([*shallow, r4, r5], query, features("before"), features("after"))
        if self.share_deep == 4:
            pyramid[-1] = _repeat_for_frames(pyramid[-1])
        logits = [self.saliency_head(pyramid).reshape(-1, CLIP_FRAMES, size, size)]
        if self.motion_head:
            pairs = [self.take(level, "pairs").reshape(-1, 2 * WIDTH, *level.shape[2:]) for level in pyramid]
            logits.append(self.motion_head(pairs).reshape(-1, CLIP_FRAMES - 1, size, size))
        return self.outputs(logits)


class PaperStream(_PaperForm):
    """Frame t, with the states of frames t-2 and t-1 -> saliency of frame t-1, check, and the state of frame t.

    With a motion head, the state of frame t also holds the decoder's outputs for frame t-1, and the motion map
    is that from frame t-2 to t-1.
    """

    def __init__(self, network: MMN, size: int, motion: bool = False) -> None:
        super().__init__(network, size, motion)
        # These are the channels and strides of r2, r3, r4, r5, the query and the memory.
        parts = [(WIDTH, 4), (WIDTH, 8), (WIDTH, 16), (WIDTH, 32), (KEY + VALUE, 32), (KEY + VALUE, 32)]
        parts += [(WIDTH, stride) for stride in STRIDES if motion]
        self.state_shapes = [(1, channels, size // stride, size // stride) for channels, stride in parts]

    def forward(self, frame: Tensor, before: Tensor, current: Tensor) -> tuple[Tensor, ...]:
        shallow, res3 = self.shallow(frame)
        new = shallow + self.deep(res3)
        old, own = self.unpack(before), self.unpack(current)
        pyramid = self.net.decode(own[:4], own[4], Features(old[:3], old[5]), Features(new[:3], new[5]))
        logits = [self.saliency_head(pyramid)]
        if self.motion_head:
            logits.append(self.motion_head([torch.cat(pair, 1) for pair in zip(own[6:], pyramid, strict=True)]))
            new += pyramid
        return *self.outputs([x.reshape(1, 1, self.size, self.size) for x in logits]), self.pack(new)


def _convolution(weight: Tensor, bias: Tensor, padding: tuple[int, int] = (0, 0), groups: int = 1) -> nn.Conv2d:
    outputs, inputs, height, width = weight.shape
    conv = nn.Conv2d(inputs * groups, outputs, (height, width), padding=padding, groups=groups, device="meta")
    conv.weight, conv.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)
    return conv


def _stack_convs(convs: Sequence[nn.Conv2d]) -> nn.Conv2d:
    """Merge 3x3 convolutions that read the same input into a single convolution."""
    weight, bias = (torch.cat([conv.get_parameter(name) for conv in convs]) for name in ("weight", "bias"))
    return _convolution(weight, bias, padding=(1, 1))


def _repeat_for_frames(x: Tensor) -> Tensor:
    """Repeat each clip's tensor for every frame of that clip."""
    return x.unsqueeze(1).expand(-1, CLIP_FRAMES, -1, -1, -1).reshape(-1, *x.shape[1:])


class FusedStage(nn.Module):
    """A `DecoderStage` whose two FFS blocks run their small operations together, to save GPU kernel launches.

    With `d_per_clip` or `m_per_clip`, that branch arrives once for each clip rather than for each frame.
    """

    def __init__(self, stage: DecoderStage, d_per_clip: bool = False, m_per_clip: bool = False) -> None:
        super().__init__()
        self.stage, self.d_per_clip, self.m_per_clip = stage, d_per_clip, m_per_clip
        fuses = (stage.fuse_query, stage.fuse_memory)
        self.gain = nn.Linear(2 * WIDTH, 2 * WIDTH, device="meta")
        self.gain.weight = nn.Parameter(torch.block_diag(*(fuse.fc.weight for fuse in fuses)))
        self.gain.bias = nn.Parameter(torch.cat([fuse.fc.bias for fuse in fuses]) + 1)

    def forward(self, d: Tensor, m: Tensor, own: Tensor, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        # Concatenate with the channels last, as they are stored. OpenVINO would otherwise reorder the data twice.
        around = torch.cat([before.permute(0, 2, 3, 1), after.permute(0, 2, 3, 1)], 3).permute(0, 3, 1, 2)
        stage, query, memory = self.stage, self.stage.fuse_query, self.stage.fuse_memory
        h, m = stage.spatial(resize(d, own.shape[2:])), stage.temporal(resize(m, own.shape[2:]))
        h = _repeat_for_frames(h) if self.d_per_clip else h
        memory_gate = _repeat_for_frames(memory.conv_h(m)) if self.m_per_clip else memory.conv_h(m)
        spatial = torch.cat([query.conv_h(h) * query.conv_l(own), memory_gate * memory.conv_l(around)], 1)
        fused = spatial * self.gain(spatial.mean((2, 3)))[:, :, None, None]
        return stage.merge(torch.cat([h, fused], 1)), m


class LowResolutionHead(nn.Module):
    """An exact rewrite of a `Head` with folded BatchNorm, which mixes channels before it resizes. See `ResizeConv`."""

    def __init__(self, head: Head, size: int) -> None:
        super().__init__()
        first, *rest = head.units
        self.resize_conv = ResizeConv(size)
        kernels = kernels_of(first.get_parameter("conv.weight"), first.get_parameter("conv.bias"))
        self.first = nn.ParameterDict({name: kernel.contiguous() for name, kernel in kernels.items()})
        self.rest = nn.Sequential(*rest, head.out) if rest else None
        self.out = None if rest else _BlockOutput(head.out)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        kernels = dict(self.first.items())
        if self.rest:
            return self.rest(F.relu(self.resize_conv(maps, kernels)))
        assert self.out
        return self.out(F.relu(self.resize_conv.blocks(maps, kernels)), F.relu(self.resize_conv.border(maps, kernels)))


class _BlockOutput(nn.Module):
    """A 3x3 convolution to one channel that reads the blocks and border of `ResizeConv` without assembling them."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        weight, bias = conv.weight, conv.get_parameter("bias")
        # Each 4x4 block of the output lies in the middle of 2x2 input blocks. The first starts at pixel 2.
        placed = torch.cat([F.pad(weight, (2 + x, 3 - x, 2 + y, 3 - y)) for y in range(BLOCK) for x in range(BLOCK)])
        self.blocks = _convolution(F.pixel_unshuffle(placed, BLOCK), bias.repeat(BLOCK**2))
        # Two lines are computed along each edge. The outer one omits the kernel's row that lies outside the image.
        lines = [line for kernel in from_each_edge(weight) for line in (F.pad(kernel, (0, 0, -1, 1)), kernel)]
        by_line = torch.cat(lines).transpose(1, 2).flatten(1, 2)[:, :, None]
        self.border = _convolution(by_line, bias.repeat(len(lines)), padding=(0, 1), groups=4)

    def forward(self, blocks: Tensor, border: Tensor) -> Tensor:
        lines = self.border(border).reshape(-1, 4, 2, 1, border.shape[3])
        return add_border(F.pixel_shuffle(self.blocks(blocks), BLOCK), lines)
