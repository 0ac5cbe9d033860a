"""NVIDIA, by the CUDA driver API as cuda.h 13.1 declares it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kernport import Unsupported
from kernport_gpu.vendor import SECOND_VERSIONS, Attributes, Exchange, Target, Vendor

if TYPE_CHECKING:
    from kernport_gpu.driver import Driver


class Cuda(Vendor):
    name = "CUDA"
    libraries = "libcuda.so.1", "nvcuda.dll"
    prefix, renamed = "cu", SECOND_VERSIONS
    attributes = Attributes(processors=16, shared_bytes=97, warp=10, major=75, minor=76)
    asks_for_shared = True
    exchange = Exchange(device_type=2, stream=1)
    driver_advice = "install NVIDIA's driver, 525 or newer"

    def target(self, driver: "Driver") -> Target:
        if driver.version < 12_000:
            found = f"{driver.version // 1000}.{driver.version % 1000 // 10}"
            raise Unsupported(f"the driver has CUDA {found}, not 12: {self.driver_advice}")
        if driver.capability < 80:
            raise Unsupported(f"{driver.name} is sm_{driver.capability}; the kernels need sm_80")
        return Target("cuda", driver.capability, driver.warp)

    @contextmanager
    def compiling(self, target: Target, driver_version: int) -> Iterator[None]:
        """Triton may choose its CUDA 13 assembler, whose binaries a CUDA 12 driver refuses."""
        from triton import knobs

        with knobs.nvidia.scope():
            if driver_version < 13_000:
                knobs.nvidia.ptxas_blackwell = knobs.nvidia.ptxas.path
            yield
