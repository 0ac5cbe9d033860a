"""From a Triton function to a binary for one target. It needs neither a GPU nor PyTorch."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernport import Unsupported
from kernport.settings import settings, user_folder
from kernport_gpu.driver import Binary
from kernport_gpu.vendor import Target

#: Triton's settings belong to the whole process.
lock = threading.RLock()

#: Unless told otherwise, the maths library of one target takes denormal numbers for zero.
_OPTIONS = {"enable_fp_fusion": True, "enable_reflect_ftz": False}


class Parameter(NamedTuple):
    """What a kernel is compiled to know of one argument."""

    type: str
    #: Whether it is a multiple of 16, which lets loads and stores be vectors.
    round: bool = False
    #: A constant's value, and its repr, which tells 1 from 1.0 and 0.0 from -0.0.
    value: Any = None
    text: str = ""


class Variant(NamedTuple):
    """One compilation of a kernel. Parameters nest in tuples as the arguments do."""

    kernel: Any
    parameters: tuple[Any, ...]
    warps: int
    stages: int


def leaves(parameters: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[Any, Parameter]]:
    """Each parameter with its place, in the order in which a launch passes them."""
    if isinstance(parameters, Parameter):
        yield path, parameters
    else:
        for at, part in enumerate(parameters):
            yield from leaves(part, (*path, at))


def like(model: tuple[Any, ...], parts: list[Any]) -> tuple[Any, ...]:
    """A tuple with the same field names as the model."""
    return getattr(model, "_make", tuple)(parts)


def compile_variant(variant: Variant, target: Target) -> Any:
    """Triton's result, with the assembly of each stage."""
    found = dict(leaves(variant.parameters))
    source = ASTSource(
        variant.kernel,
        dict(zip(variant.kernel.arg_names, _types(variant.parameters), strict=True)),
        {path: each.value for path, each in found.items() if each.type == "constexpr"},
        {path: [["tt.divisibility", 16]] for path, each in found.items() if each.round},
    )
    options = {"num_warps": variant.warps, "num_stages": variant.stages, **_OPTIONS}

    def cached_in(folder: object) -> Any:
        with lock, triton.knobs.cache.scope():
            triton.knobs.cache.dir = str(folder)
            return triton.compile(source, GPUTarget(*target), options)

    if folder := settings().cache or user_folder("cache"):
        with suppress(OSError, ValueError):  # A cache that is unwritable or damaged costs time.
            if _is_sound(compiled := cached_in(folder / "triton"), folder / "triton"):
                return compiled
    with TemporaryDirectory() as temporary:
        return cached_in(temporary)


def build(variant: Variant, target: Target, shared_bytes: int) -> Binary:
    compiled = fitted(variant, target, shared_bytes)
    facts = compiled.metadata
    return Binary(facts.name, compiled.kernel, facts.num_warps * target.warp, facts.shared)


def fitted(variant: Variant, target: Target, shared_bytes: int) -> Any:
    """Compiled with as many of the variant's pipeline stages as the shared memory holds."""
    for stages in range(variant.stages, 0, -1):
        compiled = compile_variant(variant._replace(stages=stages), target)
        if (needed := compiled.metadata.shared) <= shared_bytes:
            return compiled
    raise Unsupported(
        f"the kernel {variant.kernel.__name__} needs {needed} bytes of shared memory, "
        f"and the GPU has {shared_bytes}"
    )


def supports(target: Target) -> bool:
    known = triton.backends.backends.values()
    return any(each.compiler.supports_target(GPUTarget(*target)) for each in known)


def _is_sound(compiled: Any, folder: Path) -> bool:
    """Whether the binary is as it first was. Triton does not check, and a driver might crash."""
    record = folder / f"{compiled.metadata.hash}.sha256"
    checksum = hashlib.sha256(compiled.kernel).digest()
    if not record.exists():
        record.write_bytes(checksum)
    return record.read_bytes() == checksum


def _types(parameters: Any) -> Any:
    if isinstance(parameters, Parameter):
        return parameters.type
    return like(parameters, [*map(_types, parameters)])
