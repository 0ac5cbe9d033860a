"""AMD, by the HIP runtime as hip_runtime_api.h 7.1 declares it."""

import re
from types import MappingProxyType
from typing import TYPE_CHECKING

from kernport import Unsupported
from kernport_gpu.vendor import Attributes, Exchange, Target, Vendor

if TYPE_CHECKING:
    from kernport_gpu.driver import Driver

# The size of hipDeviceProp_tR0600, and the place of gcnArchName in it.
PROPERTIES_BYTES, ARCHITECTURE_AT = 1472, 1160


class Hip(Vendor):
    name = "HIP"
    libraries = "libamdhip64.so.7", "libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so"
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

    def target(self, driver: "Driver") -> Target:
        if (major := driver.version // 10_000_000) < 6:
            raise Unsupported(f"the runtime is HIP {major}: {self.driver_advice}")
        properties = driver.ask_bytes("GetDeviceProperties", PROPERTIES_BYTES, driver.device)
        # The name is followed by features, as in "gfx942:sramecc+:xnack-".
        name = re.split(b"[:\0]", properties[ARCHITECTURE_AT:])[0].decode()
        return Target("hip", name, driver.warp)
