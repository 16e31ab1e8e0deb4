"""Pixels and maps live in host memory or on a GPU, and most of the runtime treats both alike."""

import numpy as np

from .cuda.array import DeviceArray

Array = np.ndarray | DeviceArray
