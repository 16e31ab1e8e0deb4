"""Clips that are on the GPU already go in and come out without touching the host.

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
