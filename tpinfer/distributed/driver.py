"""Whether NVIDIA's driver can run the installed build of torch."""

import ctypes

import torch

from tpinfer.errors import TpinferError

#: torch 2.14 is the last release with a CUDA 12 build.
CUDA_12_INSTALL = (
    "pip install --force-reinstall 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126"
)
FIRST_DRIVER = {12: 525, 13: 580}


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def mismatch() -> str | None:
    """What is wrong and how to mend it. Within a major version of CUDA, an older driver runs a newer build."""
    driver = cuda_version()
    if driver is None or torch.version.cuda is None:
        return None
    needed = int(torch.version.cuda.split(".")[0])
    if driver[0] >= needed:
        return None
    update = f"Update the driver to {FIRST_DRIVER[needed]} or later" if needed in FIRST_DRIVER else "Update the driver"
    remedy = f"{update}, or install torch's CUDA 12 build: {CUDA_12_INSTALL}" if driver[0] == 12 else f"{update}."
    return (
        f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, "
        f"and this NVIDIA driver runs CUDA {driver[0]}.{driver[1]} at most. {remedy}"
    )


def require_match() -> None:
    problem = mismatch()
    if problem:
        raise TpinferError(problem)
