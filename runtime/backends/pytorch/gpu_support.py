"""Whether this PyTorch can use a GPU, and if not, why."""

import torch

from ...cuda.driver import count_devices, require_driver
from ...errors import BackendError


def require_torch_cuda() -> None:
    """Raise a BackendError that names the cause and the fix, unless PyTorch can compute on an NVIDIA GPU."""
    if torch.version.cuda is None:
        raise BackendError(
            f"PyTorch {torch.__version__} is a CPU-only build, as PyPI's is on Windows. "
            "Install a CUDA build from pytorch.org/get-started, or use device cpu."
        )
    if not torch.cuda.is_available():
        count_devices()
        require_driver(int(torch.version.cuda.partition(".")[0]), f"PyTorch {torch.__version__}")
        raise BackendError(
            f"PyTorch {torch.__version__} sees no GPU. Check CUDA_VISIBLE_DEVICES and nvidia-smi, or use device cpu."
        )
