"""Seeded weights for the lite network, at the scale of trained ones."""

import numpy as np
import torch

from mamnet.lite.network import Lite

from .golden import seeded


def seeded_lite_state(seed=1):
    state = Lite(motion=True).state_dict()
    for key, value in state.items():
        if value.ndim:
            damped = key.endswith(("gamma", "pw_proj.bn.weight", "conv_h.weight", "decoder.out.weight"))
            state[key] = torch.from_numpy(
                np.array(seeded.tensor(seed, key, tuple(value.shape)) * (0.25 if damped else 1))
            )
    return state
