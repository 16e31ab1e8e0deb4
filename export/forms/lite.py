"""The deployment form of the lite network."""

from torch import Tensor

from mamnet.folding import fold_batch_norm
from mamnet.lite.encoders import STRIDE
from mamnet.lite.network import FINE, KEY, KEY_FRAME, SHARPNESS, Decoded, Lite, neighbouring_pairs, to_pixels
from runtime.clips import CLIP_FRAMES

from .common import Deployed, RowNormalise
from .lite_parts import FoldedDeepEncoder


class _Shared(Deployed):
    """What the clip network and the stream network share."""

    positions: Tensor
    closeness: Tensor

    def __init__(self, network: Lite, size: int, motion: bool) -> None:
        super().__init__()
        net = fold_batch_norm(network)
        self.size, self.side = size, size // STRIDE
        self.normalise = RowNormalise(net.normalise, size)
        self.deep = FoldedDeepEncoder(net.deep, self.side)
        self.shallow, self.selector, self.memory, self.decoder = net.shallow, net.selector, net.memory, net.decoder
        self.motion_head = net.motion_head if motion else None
        self.register_buffer("positions", net.selector.positions(self.side).contiguous(), persistent=False)
        self.register_buffer("closeness", net.memory.closeness(self.side), persistent=False)
        self.requires_grad_(False).eval()

    def decode(self, clips: Tensor, key_frame: int) -> Decoded:
        count, size = clips.shape[1], self.size
        rows = self.normalise.rows(clips)
        values = self.selector(self.deep(rows.reshape(-1, count, size, size * 3)[:, key_frame]), self.positions)
        level2, level4, level8, level16 = self.shallow(self.normalise.as_frames(rows))
        own = self.memory.keys(level16).reshape(-1, count, self.side**2, KEY)
        read = self.memory(level16, own, own[:, key_frame : key_frame + 1], values[:, None], self.closeness)
        return self.decoder.fine(self.decoder.coarse(read, level8), level4, level2)

    def maps(self, logits: list[Tensor], counts: tuple[int, int]) -> tuple[Tensor, ...]:
        """Of saliency and perhaps motion, which have `counts` maps a clip."""
        pixels = [to_pixels(x).reshape(-1, n, self.size, self.size) for x, n in zip(logits, counts, strict=False)]
        return self.finish(pixels)


class LiteClips(_Shared):
    """uint8 RGB (B, 4, S, S, 3) -> saliency (B, 4, S, S), perhaps motion (B, 3, S, S), and check."""

    def forward(self, clips: Tensor) -> tuple[Tensor, ...]:
        decoded = self.decode(clips, KEY_FRAME)
        motion = [self.motion_head(*neighbouring_pairs(decoded, CLIP_FRAMES))] if self.motion_head else []
        return self.maps([SHARPNESS * decoded.logits, *motion], (CLIP_FRAMES, CLIP_FRAMES - 1))


class LiteStream(_Shared):
    """Frame t, with the states of frames t-2 and t-1 -> saliency of frame t-1, check, and the state of frame t.

    Each frame is its own key frame. Its state is its logits, and with a motion head the features that this reads.
    """

    def __init__(self, network: Lite, size: int, motion: bool = False) -> None:
        super().__init__(network, size, motion)
        self.state_shapes = [(1, channels, size // 2, size // 2) for channels in ((FINE, 4) if motion else (4,))]

    def forward(self, frame: Tensor, before: Tensor, current: Tensor) -> tuple[Tensor, ...]:
        new, own = self.decode(frame, 0), self.unpack(current)
        motion = [self.motion_head(Decoded(*self.unpack(before)), Decoded(*own))] if self.motion_head else []
        return *self.maps([SHARPNESS * own[-1], *motion], (1, 1)), self.pack(new if self.motion_head else [new.logits])
