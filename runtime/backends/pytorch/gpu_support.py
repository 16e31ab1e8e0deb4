"""Whether this PyTorch can use a GPU, and if not, why."""

import torch

from ...cuda.driver import Device
from ...errors import BackendError

LIBRARY = f"PyTorch {torch.__version__}"


def require_torch_cuda(index: int = 0) -> None:
    """Raise a BackendError that names the cause and the fix, unless PyTorch can compute on the GPU `index`."""
    if torch.version.cuda is None:
        raise BackendError(
            f"{LIBRARY} is a CPU-only build, as PyPI's is on Windows. "
            "Install a CUDA build from pytorch.org/get-started, or use device cpu."
        )
    Device(index).require_cuda(torch.version.cuda, LIBRARY)
    if not torch.cuda.is_available():
        raise BackendError(f"{LIBRARY} cannot start CUDA. Check the driver with nvidia-smi, or use device cpu.")
