"""Lets go of the memory behind a weight that was mapped from a file."""

import ctypes
import mmap
import sys
from contextlib import suppress

import torch
from torch import Tensor

PRESENT_BIT, SWAPPED_BIT, FILE_BIT = 63, 62, 61  # Of an entry in /proc/self/pagemap.


def release_file_pages(tensor: Tensor) -> None:
    """Drops the tensor's unmodified file pages from this process. Reading it again maps them back.

    Loaders map a whole checkpoint at once, so freeing one weight would otherwise free nothing.
    """
    if sys.platform != "linux" or type(tensor.data) is not Tensor or not tensor.is_cpu:
        return
    if tensor.untyped_storage().resizable() or not tensor.is_contiguous():
        return
    first, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    if first >= end:
        return
    with suppress(OSError), open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(8 * first)
        flags = bytearray(pagemap.read(8 * (end - first)))
        if len(flags) != 8 * (end - first):
            return
        pages = torch.frombuffer(flags, dtype=torch.int64)
        # A page that is held anywhere but in the file has been written to, and must stay.
        if not ((pages >> PRESENT_BIT | pages >> SWAPPED_BIT) & ~(pages >> FILE_BIT) & 1).any():
            start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t((end - first) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
