"""Puts allocheck's fast allocator under PyTorch."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path

__all__ = ["LIBRARY", "install", "memory_stats"]

LIBRARY = Path(__file__).with_name("liballocheck_pluggable.so")
"""The shared library, for `allocheck check lib:...` or another host."""

_NO_LIMIT = 2**64 - 1


def _library() -> ctypes.CDLL:
    if not LIBRARY.exists():
        raise RuntimeError(f"{LIBRARY} is missing: it is only in wheels that pip built on Linux")
    library = ctypes.CDLL(str(LIBRARY))
    library.allocheck_set_policy.argtypes = [ctypes.c_char_p, ctypes.c_uint64]
    library.allocheck_set_policy.restype = ctypes.c_char_p
    library.allocheck_stats_json.restype = ctypes.c_char_p
    return library


def install(policy: str | None = None) -> None:
    """Replaces PyTorch's CUDA allocator. Call it before anything uses CUDA.

    `policy` is spelt as on the command line, such as "pytorch,expandable_segments:True". By default
    it is ALLOCHECK_POLICY, or else "pytorch" with PYTORCH_CUDA_ALLOC_CONF.

    Running out of memory raises a RuntimeError with PyTorch's usual message. So does an allocation
    while a CUDA graph is being captured, which is not supported.
    """
    library = _library()
    if policy is not None and (error := library.allocheck_set_policy(policy.encode(), _NO_LIMIT)):
        raise ValueError(error.decode())

    import torch

    def address(name: str) -> int | None:
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value

    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        str(LIBRARY), "allocheck_malloc", "allocheck_free"
    )
    # Without the first hook PyTorch drops record_stream, and blocks would be reused too early.
    allocator.allocator().set_record_stream_fn(address("allocheck_record_stream"))
    allocator.allocator().set_reset_fn(address("allocheck_empty_cache"))
    torch.cuda.memory.change_current_allocator(allocator)


def memory_stats(device: int = 0) -> dict[str, int]:
    """What `torch.cuda.memory_stats()` would return, which it does not for a plugged allocator."""
    library = _library()
    if (text := library.allocheck_stats_json(device)) is None:
        library.allocheck_last_error.restype = ctypes.c_char_p
        raise RuntimeError(library.allocheck_last_error().decode())
    stats: dict[str, int] = json.loads(text)
    return stats
