"""What the engine asks of the system's memory management."""

import ctypes
import math
import mmap
import platform
from collections.abc import Callable

import psutil
import torch

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc hands large buffers back at once, and faulting them in again can take a third of a
    step on a virtual machine. Torch caches GPU memory itself, but not CPU memory.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TOP_PAD, 64 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def lasting_like(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """An empty tensor that will outlive its step. On a CPU it gets pages of its own.

    In the heap, caches that grow and end at different times leave holes of half their size.
    """
    if not like.is_cpu:
        return like.new_empty(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def page_releaser() -> Callable[[torch.Tensor], None]:
    """A function that unloads a tensor if it is an unchanged view of a file, and so loses nothing.

    A mapped checkpoint would otherwise stay resident beside its packed copy until the last layer.
    """
    maps = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else []
    unchanged = [
        [int(address, 16) for address in found.addr.split("-")]
        for found in maps
        if found.path.startswith("/") and not (found.anonymous or found.swap)
    ]

    def release(tensor: torch.Tensor) -> None:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        end = tensor.data_ptr() + tensor.nbytes
        if any(low <= start and end <= high for low, high in unchanged):
            span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)

    return release
