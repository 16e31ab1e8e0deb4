from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from benchmarks.reference import deployed_gmacs, reference_gmacs
from export.forms import deploy
from mamnet import checkpoint
from mamnet.network import MMN, Features, neighbours, resize
from mamnet.resize_conv import STRIDES, ResizeConv, kernels_of
from runtime.spec import Spec

from .golden import seeded
from .helpers import golden, kept, noise


@pytest.mark.parametrize("seed", [1, 2])
@torch.no_grad()
def test_reference_matches_every_golden_array(golden_ckpt, seed):
    network, expected = checkpoint.load(golden_ckpt(seed)), golden(seed)
    clip, long_clip = (torch.from_numpy(seeded.clip(seed, frames))[None] for frames in (4, 7))
    results = {
        "saliency": network(clip)[0],
        "saliency_1_frame": network(clip[:, :1])[0],
        "saliency_7_frames": network(long_clip)[0],
        "motion": network.motion(clip)[0, 1],
    }
    assert set(results) == set(expected) - {"kept"}
    for name, maps in results.items():
        np.testing.assert_allclose(kept(maps), expected[name], atol=1e-4, rtol=0, err_msg=name)


def test_parameter_and_mac_counts_match_the_paper():
    assert sum(weight.numel() for weight in MMN().parameters()) == 50_808_487
    assert round(reference_gmacs(Spec(backbone="resnet101")), 1) == 82.1
    assert deployed_gmacs(Spec(backbone="resnet101")) <= 68


def test_checkpoint_keys_and_shapes_match_the_authors():
    lines = Path(seeded.__file__).with_name("keys.tsv").read_text().splitlines()
    ours = {key: "x".join(map(str, v.shape)) or "scalar" for key, v in checkpoint.state_of(MMN(motion=True)).items()}
    assert ours == dict(line.split("\t") for line in lines)


@pytest.mark.parametrize(("size", "frames"), [(32, 1), (64, 2), (96, 1), (160, 2)])
def test_resize_conv_equals_resizing_then_convolving_including_the_border(size, frames):
    torch.manual_seed(size)
    maps = [torch.randn(2, 64, size // stride, size // stride) for stride in STRIDES * frames]
    weight, bias = torch.randn(5, 192 * frames, 3, 3) / 40, torch.randn(5)
    expected = F.conv2d(torch.cat([resize(level, (size, size)) for level in maps], 1), weight, bias, padding=1)
    result = ResizeConv(size)([torch.cat(maps[i::3], 1) for i in range(3)], kernels_of(weight, bias))
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("share_deep", "source"), [(1, [0, 1, 2, 3]), (2, [1, 1, 2, 2]), (4, [1, 1, 1, 1])])
@torch.no_grad()
def test_share_deep_equals_the_reference_run_on_the_key_frames_deep_features(small_ckpt, share_deep, source):
    network, clips = checkpoint.load(small_ckpt), torch.from_numpy(noise(2, 4, 64, 64))
    maps = deploy(network, 64, share_deep=share_deep)(clips)[0]
    for clip, result in zip(clips, maps, strict=True):
        (r2, r3, r4, r5), res5 = network.encoder(clip)
        own = [r2, r3, r4[source], r5[source]]
        features = Features(own[:3], network.astm.memory(res5[source]))
        before, after = (features.take(torch.tensor(order)) for order in neighbours(4))
        pyramid = network.decode(own, network.astm.query(res5[source]), before, after)
        torch.testing.assert_close(result, network.saliency_head(pyramid, (64, 64))[:, 0].sigmoid(), atol=1e-4, rtol=0)


def test_resize_conv_has_the_gradients_of_the_plain_convolution():
    torch.manual_seed(0)
    maps = [torch.randn(2, 64, 32 // stride, 32 // stride, requires_grad=True) for stride in STRIDES]
    weight, output_gradient = (torch.randn(3, 192, 3, 3) / 40).requires_grad_(), torch.randn(2, 3, 32, 32)
    plain = F.conv2d(torch.cat([resize(level, (32, 32)) for level in maps], 1), weight, padding=1)
    results = (ResizeConv(32)(maps, kernels_of(weight)), plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [weight, *maps], output_gradient) for y in results), atol=1e-3, rtol=0
    )
