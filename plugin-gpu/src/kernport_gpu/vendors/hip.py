"""AMD, by the HIP runtime as hip_runtime_api.h 7.1 declares it."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from kernport import Unsupported
from kernport_gpu.vendor import Attributes, Exchange, Target, Vendor

if TYPE_CHECKING:
    from kernport_gpu.driver import Driver

# The size of hipDeviceProp_tR0600, and the place of gcnArchName in it.
PROPERTIES_BYTES, ARCHITECTURE_AT = 1472, 1160

_RUNTIME = "libamdhip64"
#: The folders of AMD's own wheel, and of a PyTorch that brings its runtime along.
_IN_WHEELS = "_rocm_sdk_core*/lib", "torch/lib"


class Hip(Vendor):
    name = "HIP"
    prefix = "hip"
    renamed = MappingProxyType(
        {
            "GetErrorString": "DrvGetErrorString",
            "DeviceGetCount": "GetDeviceCount",
            "GetDeviceProperties": "GetDevicePropertiesR0600",
            "CtxSynchronize": "DeviceSynchronize",
            "MemAlloc": "Malloc",
            "MemFree": "Free",
            "MemHostAlloc": "HostMalloc",
            "MemHostGetDevicePointer": "HostGetDevicePointer",
            "LaunchKernel": "ModuleLaunchKernel",
            "StreamCreate": "StreamCreateWithFlags",
        }
    )
    own_functions = MappingProxyType({"GetDeviceProperties": "char *, int", "GetLastError": "void"})
    forgets_error = "GetLastError"
    attributes = Attributes(processors=63, shared_bytes=74, warp=87, major=23, minor=61)
    asks_for_shared = False
    exchange = Exchange(device_type=10, stream=0)
    driver_advice = "install ROCm 6 or newer"

    @property
    def libraries(self) -> tuple[str, ...]:
        """Two runtimes in a process share no memory, so the first is the one that others use."""
        in_wheels = [each for path in sys.path for x in _IN_WHEELS for each in _runtimes(path, x)]
        roots = *map(os.environ.get, ("HIP_PATH", "ROCM_PATH")), sys.prefix
        in_roots = [each for root in roots for each in _runtimes(root, "lib")]
        by_name = [*(f"{_RUNTIME}.so.{major}" for major in range(12, 5, -1)), f"{_RUNTIME}.so"]
        return *_loaded(), *in_wheels, *in_roots, *by_name, *_runtimes("/opt", "rocm/lib")

    def target(self, driver: "Driver") -> Target:
        if (major := driver.version // 10_000_000) < 6:
            raise Unsupported(f"the runtime is HIP {major}: {self.driver_advice}")
        properties = driver.ask_bytes("GetDeviceProperties", PROPERTIES_BYTES, driver.device)
        # The name is followed by features, as in "gfx942:sramecc+:xnack-".
        name = re.split(b"[:\0]", properties[ARCHITECTURE_AT:])[0].decode()
        return Target("hip", name, driver.warp)


def _loaded() -> list[str]:
    with suppress(OSError):  # Only Linux has this file.
        mappings = os.fsdecode(Path("/proc/self/maps").read_bytes())
        return re.findall(rf" (/.*/{_RUNTIME}[^/\n]*)$", mappings, re.MULTILINE)[:1]
    return []


def _runtimes(root: str | None, folders: str) -> list[str]:
    """Of any version. None is taken from the working folder."""
    if not root or not Path(root).is_absolute():
        return []
    return [str(file) for file in sorted(Path(root).glob(f"{folders}/{_RUNTIME}.so*"))]
