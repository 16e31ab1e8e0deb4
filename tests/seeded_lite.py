"""Seeded weights for the lite network, scaled so that its activations are as large as with trained weights."""

import numpy as np
import torch

from mamnet.lite.network import Lite

from .golden import seeded


def seeded_lite_state(seed=1):
    state = Lite(motion=True).state_dict()
    for key, value in state.items():
        if value.ndim:
            is_scaled_down = key.endswith(("gamma", "pw_proj.bn.weight", "conv_h.weight", "decoder.out.weight"))
            gain = 0.25 if is_scaled_down else 1
            state[key] = torch.from_numpy(np.array(seeded.tensor(seed, key, tuple(value.shape)) * gain))
    return state
