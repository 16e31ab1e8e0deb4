"""The deployment forms of the paper's network: the modules that are exported in its place, and do less work.

`PaperClips` takes clips of four frames, and `PaperStream` takes one frame at a time. Their output `check` holds the
mean logit of each row of each map, in which the runtime detects overflows.

In shapes, B is the number of clips, and S the input's width and height. res2..res5 are the ResNet's outputs at strides
4..32, and r2..r5 are those outputs reduced to 64 channels. The pyramid is the decoder's three outputs. The query and
the memory are the inputs of the ASTM (adjacent space-time memory), in which a frame attends to its two neighbours.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mamnet.network import (
    KEY_CHANNELS,
    MMN,
    VALUE_CHANNELS,
    WIDTH,
    DecoderStage,
    Features,
    Head,
    fold_batch_norm,
    neighbours,
    resize,
)
from mamnet.resize_conv import BLOCK, STRIDES, ResizeConv, add_border, from_each_edge, kernels_of
from runtime.clips import CLIP_FRAMES

from .common import Deployed, RowNormalise

# With --share-deep 2 or 4, only these frames of a clip run through the deep half of the ResNet. They are called key
# frames, and the other frames reuse their deep features.
KEY_FRAMES = {2: slice(1, 3), 4: slice(1, 2)}


class _PaperForm(Deployed):
    """The rewritten layers that both forms use. Set `single_key_frame` if all frames of a clip share deep features."""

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
        # With `single_key_frame`, the whole first stage runs once for each clip, and so does the temporal branch of
        # every stage. The second stage repeats the spatial branch for each frame.
        net.decoder = nn.ModuleList(
            FusedStage(
                stage,
                spatial_per_clip=single_key_frame and index == 1,
                temporal_per_clip=single_key_frame and index > 0,
            )
            for index, stage in enumerate(stages)
        )
        del astm.query, astm.memory, net.saliency_head, net.motion_head
        self.requires_grad_(False).eval()

    def shallow(self, clips: Tensor) -> tuple[list[Tensor], Tensor]:
        """Run the first half of the encoder. Return [r2, r3], and res3, which is the input of `deep`."""
        res2, res3 = self.net.encoder.resnet.shallow(clips)
        return [self.net.encoder.reduce[0](res2), self.net.encoder.reduce[1](res3)], res3

    def deep(self, res3: Tensor) -> list[Tensor]:
        """Run the second half of the encoder. Return r4, r5, the query and the memory."""
        res4, res5 = self.net.encoder.resnet.deep(res3)
        reduce = self.net.encoder.reduce
        return [reduce[2](res4), reduce[3](res5), *self.key_value(res5).split(KEY_CHANNELS + VALUE_CHANNELS, 1)]


class PaperClips(_PaperForm):
    """uint8 RGB (B, 4, S, S, 3) -> saliency (B, 4, S, S), optionally motion (B, 3, S, S), and `check`."""

    def __init__(self, network: MMN, size: int, motion: bool = False, share_deep: int = 1) -> None:
        super().__init__(network, size, motion, single_key_frame=share_deep == 4)
        self.share_deep = share_deep
        previous_frames, next_frames = neighbours(CLIP_FRAMES)
        orders = {
            "before": previous_frames,
            "after": next_frames,
            "pairs": [t + step for t in range(CLIP_FRAMES - 1) for step in (0, 1)],  # The motion head reads these.
            "nearest": [0, 0, 1, 1],  # With --share-deep 2, each frame uses the nearer of the two key frames.
        }
        for name, order in orders.items():
            self.register_buffer(name, torch.tensor(order), persistent=False)

    def take(self, x: Tensor, order: str, frames: int = CLIP_FRAMES) -> Tensor:
        """Reorder or repeat the frames of each clip, by the indices in the buffer named `order`.

        `frames` is the number of frames that `x` has for each clip.
        """
        x = x.permute(0, 2, 3, 1)  # Inference libraries store channels last, so the gather then copies whole frames.
        x = x.reshape(-1, frames, *x.shape[1:]).index_select(1, self.get_buffer(order)).reshape(-1, *x.shape[1:])
        return x.permute(0, 3, 1, 2)

    def forward(self, clips: Tensor) -> tuple[Tensor, ...]:
        size = self.size
        fine_levels, res3 = self.shallow(clips)
        if self.share_deep > 1:
            key_frames = KEY_FRAMES[self.share_deep]
            res3 = res3.reshape(-1, CLIP_FRAMES, *res3.shape[1:])[:, key_frames].reshape(-1, *res3.shape[1:])
        r4, r5, query, memory = (self.take(x, "nearest", 2) if self.share_deep == 2 else x for x in self.deep(res3))

        def neighbour_features(order: str) -> Features:
            neighbour_r4, neighbour_memory = [x if self.share_deep == 4 else self.take(x, order) for x in (r4, memory)]
            return Features([*(self.take(level, order) for level in fine_levels), neighbour_r4], neighbour_memory)

        previous, following = neighbour_features("before"), neighbour_features("after")
        pyramid = self.net.decode([*fine_levels, r4, r5], query, previous, following)
        if self.share_deep == 4:
            pyramid[-1] = _repeat_for_frames(pyramid[-1])
        logits = [self.saliency_head(pyramid).reshape(-1, CLIP_FRAMES, size, size)]
        if self.motion_head:
            pairs = [self.take(level, "pairs").reshape(-1, 2 * WIDTH, *level.shape[2:]) for level in pyramid]
            logits.append(self.motion_head(pairs).reshape(-1, CLIP_FRAMES - 1, size, size))
        return self.outputs(logits)


class PaperStream(_PaperForm):
    """Takes frame t, and the states of frames t-2 (`before`) and t-1 (`current`).

    It returns the saliency of frame t-1, optionally the motion from t-2 to t-1, `check`, and the state of frame t. A
    frame's state holds its r2..r5, query and memory. With a motion head, it also holds the previous frame's pyramid.
    """

    def __init__(self, network: MMN, size: int, motion: bool = False) -> None:
        super().__init__(network, size, motion)
        # These are the channels and strides of r2, r3, r4, r5, the query and the memory.
        parts = [(WIDTH, stride) for stride in (4, 8, 16, 32)] + 2 * [(KEY_CHANNELS + VALUE_CHANNELS, 32)]
        parts += [(WIDTH, stride) for stride in STRIDES if motion]
        self.state_shapes = [(1, channels, size // stride, size // stride) for channels, stride in parts]

    def forward(self, frame: Tensor, before: Tensor, current: Tensor) -> tuple[Tensor, ...]:
        fine_levels, res3 = self.shallow(frame)
        state_t = fine_levels + self.deep(res3)
        state_t_minus_2, state_t_minus_1 = self.unpack(before), self.unpack(current)
        previous, following = (Features(state[:3], memory=state[5]) for state in (state_t_minus_2, state_t))
        levels, query, previous_pyramid = state_t_minus_1[:4], state_t_minus_1[4], state_t_minus_1[6:]
        pyramid = self.net.decode(levels, query, previous, following)
        logits = [self.saliency_head(pyramid)]
        if self.motion_head:
            pairs = zip(previous_pyramid, pyramid, strict=True)
            logits.append(self.motion_head([torch.cat(pair, 1) for pair in pairs]))
            state_t += pyramid
        return *self.outputs([x.reshape(1, 1, self.size, self.size) for x in logits]), self.pack(state_t)


def _convolution(weight: Tensor, bias: Tensor, padding: tuple[int, int] = (0, 0), groups: int = 1) -> nn.Conv2d:
    """Return a convolution layer with this weight and bias."""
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
    """A `DecoderStage` that launches fewer GPU kernels, because its two fusion modules share their small operations.

    The fusion modules are the paper's FFS (feature fusion strategy). The spatial branch carries the frame's features,
    and the temporal branch carries what was read from its neighbours. With `spatial_per_clip` or `temporal_per_clip`,
    the input of that name has one item for each clip, rather than one for each frame.
    """

    def __init__(self, stage: DecoderStage, spatial_per_clip: bool = False, temporal_per_clip: bool = False) -> None:
        super().__init__()
        self.stage, self.spatial_per_clip, self.temporal_per_clip = stage, spatial_per_clip, temporal_per_clip
        fusions = (stage.fuse_query, stage.fuse_memory)
        # Each fusion module scales its channels by 1 + fc(mean). This layer is both fc layers, with the 1 in its bias.
        self.gain = nn.Linear(2 * WIDTH, 2 * WIDTH, device="meta")
        self.gain.weight = nn.Parameter(torch.block_diag(*(fusion.fc.weight for fusion in fusions)))
        self.gain.bias = nn.Parameter(torch.cat([fusion.fc.bias for fusion in fusions]) + 1)

    def forward(
        self, spatial: Tensor, temporal: Tensor, level: Tensor, previous_level: Tensor, next_level: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return both branches at the size of `level`, which is the frame's r4, r3 or r2."""
        # Concatenate with the channels last, as they are stored. OpenVINO would otherwise reorder the data twice.
        channels_last = [x.permute(0, 2, 3, 1) for x in (previous_level, next_level)]
        neighbour_levels = torch.cat(channels_last, 3).permute(0, 3, 1, 2)
        stage, spatial_fusion, temporal_fusion = self.stage, self.stage.fuse_query, self.stage.fuse_memory
        spatial = stage.spatial(resize(spatial, level.shape[2:]))
        temporal = stage.temporal(resize(temporal, level.shape[2:]))
        if self.spatial_per_clip:
            spatial = _repeat_for_frames(spatial)
        temporal_gate = temporal_fusion.conv_h(temporal)
        if self.temporal_per_clip:
            temporal_gate = _repeat_for_frames(temporal_gate)
        gated_level = spatial_fusion.conv_h(spatial) * spatial_fusion.conv_l(level)
        gated = torch.cat([gated_level, temporal_gate * temporal_fusion.conv_l(neighbour_levels)], 1)
        fused = gated * self.gain(gated.mean((2, 3)))[:, :, None, None]
        return stage.merge(torch.cat([spatial, fused], 1)), temporal


class LowResolutionHead(nn.Module):
    """Computes the same logits as a `Head` whose BatchNorm is folded, but mixes the channels before it resizes.

    `ResizeConv` replaces the resizes and the first convolution. In the motion head, the other layers follow unchanged
    as `rest`. The saliency head has only one other layer, which becomes `out`.
    """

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
    """A 3x3 convolution to one channel, which never needs its many input channels assembled at full size.

    It reads the two parts that `ResizeConv` computes: blocks of 4x4 pixels, and the lines along the image's edges.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        weight, bias = conv.weight, conv.get_parameter("bias")
        # Each 4x4 block of the output is computed from 2x2 input blocks. Along each axis, the first two input blocks
        # cover pixels -1 to 6, and the first output block covers pixels 2 to 5. For each of a block's 16 output pixels,
        # the 3x3 weights are padded with zeros to their position within those 8x8 input pixels.
        weights_8x8 = [F.pad(weight, (2 + x, 3 - x, 2 + y, 3 - y)) for y in range(BLOCK) for x in range(BLOCK)]
        self.blocks = _convolution(F.pixel_unshuffle(torch.cat(weights_8x8), BLOCK), bias.repeat(BLOCK**2))
        # The output blocks leave two lines along each edge uncovered, so these are computed from the input's border.
        # The outer line omits the row of the weights that lies outside the image.
        lines = [line for kernel in from_each_edge(weight) for line in (F.pad(kernel, (0, 0, -1, 1)), kernel)]
        by_line = torch.cat(lines).transpose(1, 2).flatten(1, 2)[:, :, None]
        self.border = _convolution(by_line, bias.repeat(len(lines)), padding=(0, 1), groups=4)

    def forward(self, blocks: Tensor, border: Tensor) -> Tensor:
        lines = self.border(border).reshape(-1, 4, 2, 1, border.shape[3])
        return add_border(F.pixel_shuffle(self.blocks(blocks), BLOCK), lines)
