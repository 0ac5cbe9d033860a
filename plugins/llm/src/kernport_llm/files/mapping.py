"""Model files mapped into memory, whose pages are given back once a backend has repacked them."""

import mmap
from functools import partial
from pathlib import Path

from kernport_llm.checkpoint import Tensor


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def mapped_tensor(
    name: str, format: str, shape: tuple[int, ...], data: mmap.mmap, start: int, stop: int
) -> Tensor:
    return Tensor(
        name, format, shape, memoryview(data)[start:stop], partial(_release, data, start, stop)
    )


def _release(data: mmap.mmap, start: int, stop: int) -> None:
    """The bytes stay readable: a page that is touched again comes back from the file."""
    if hasattr(mmap, "MADV_DONTNEED"):
        start -= start % mmap.PAGESIZE
        data.madvise(mmap.MADV_DONTNEED, start, stop - start)
