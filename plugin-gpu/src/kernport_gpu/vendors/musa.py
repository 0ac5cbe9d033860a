"""Moore Threads, by the MUSA driver API, which follows the names and numbers of NVIDIA's."""

from typing import TYPE_CHECKING

from kernport import Unsupported
from kernport_gpu.vendor import SECOND_VERSIONS, Attributes, Target, Vendor

if TYPE_CHECKING:
    from kernport_gpu.driver import Driver


class Musa(Vendor):
    name = "MUSA"
    libraries = "libmusa.so.1", "libmusa.so", "/usr/local/musa/lib/libmusa.so"
    prefix, renamed = "mu", SECOND_VERSIONS
    attributes = Attributes(processors=16, shared_bytes=97, warp=10, major=75, minor=76)
    asks_for_shared = True
    exchange = None  # DLPack has no number for these devices.
    driver_advice = "install the MUSA SDK"
    compiler_advice = "install FlagTree, a fork of Triton, with its mthreads backend"

    def target(self, driver: "Driver") -> Target:
        if driver.capability < 31:
            raise Unsupported(f"{driver.name} is mp_{driver.capability}; the kernels need mp_31")
        return Target("musa", driver.capability, driver.warp)
