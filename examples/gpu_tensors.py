"""Clips and frames that are on the GPU already go in and come out without touching the host.

Usage: python examples/gpu_tensors.py model.plan
"""

import sys

import torch

from runtime import Engine

with Engine(sys.argv[1]) as engine:
    size = engine.spec.size
    clips = torch.randint(256, (2, 4, size, size, 3), dtype=torch.uint8, device=engine.device)
    maps = torch.from_dlpack(engine(clips))
    print(tuple(maps.shape), maps.device)

    # A GPU decoder gives frames of any size, and often with one plane for each colour.
    decoded = torch.randint(256, (6, 3, 720, 1280), dtype=torch.uint8, device=engine.device)
    for saliency in engine.stream(frame.permute(1, 2, 0) for frame in decoded):
        mask = torch.from_dlpack(saliency) > 0.5
        print(tuple(mask.shape), mask.device)
