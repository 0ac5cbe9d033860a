"""A recording stand-in for a vendor's driver. It is a test double, and never a backend.

It is a real shared library, whose symbols, prototypes and constants come from the vendor's header.
Each function hands its arguments to Python, which keeps "device" memory on the host.
"""

import atexit
import ctypes
import re
import shutil
from bisect import bisect_right, insort
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import kernport as kp
from kernport_gpu import driver
from kernport_gpu.backend import Gpu
from kernport_gpu.compiler import leaves
from kernport_gpu.vendors import VENDORS
from tests.helpers import run

BACKENDS = Path(find_spec("triton").origin).parent / "backends"
BY_NAME = {vendor.name: vendor for vendor in VENDORS}

_CUDA = {
    "processors": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
    "shared_bytes": "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "warp": "CU_DEVICE_ATTRIBUTE_WARP_SIZE",
    "major": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "minor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
    "HOST_MAPPED": "CU_MEMHOSTALLOC_DEVICEMAP",
    "STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
    "CAPTURE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
    "MAX_DYNAMIC_SHARED": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
}
_HIP = {
    "processors": "hipDeviceAttributeMultiprocessorCount",
    "shared_bytes": "hipDeviceAttributeMaxSharedMemoryPerBlock",
    "warp": "hipDeviceAttributeWarpSize",
    "major": "hipDeviceAttributeComputeCapabilityMajor",
    "minor": "hipDeviceAttributeComputeCapabilityMinor",
    "OUT_OF_MEMORY": "hipErrorOutOfMemory",
    "HOST_MAPPED": "hipHostMallocMapped",
    "STREAM_NON_BLOCKING": "hipStreamNonBlocking",
    "CAPTURE_RELAXED": "hipStreamCaptureModeRelaxed",
    "properties_bytes": "sizeof(hipDeviceProp_t)",
    "architecture_at": "__builtin_offsetof(hipDeviceProp_t, gcnArchName)",
}
#: The header, its folder, its prefix and its constants. CUDA's stands in for MUSA's.
HEADERS = {
    "CUDA": ("cuda.h", "nvidia", "cu", _CUDA),
    "MUSA": ("cuda.h", "nvidia", "cu", _CUDA),
    "HIP": ("hip/hip_runtime_api.h", "amd", "hip", _HIP),
}

_H100 = {"processors": 132, "shared_bytes": 232448, "warp": 32, "major": 9, "minor": 0}
_RADEON = {"processors": 48, "shared_bytes": 65536, "warp": 32, "major": 11, "minor": 0}
CARDS = {
    "sm_90": {**_H100, "vendor": "CUDA", "version": 13010},
    "sm_80": {**_H100, "vendor": "CUDA", "version": 12020, "major": 8, "shared_bytes": 166912},
    "gfx942": {**_RADEON, "vendor": "HIP", "version": 70100000, "warp": 64, "processors": 304},
    "gfx1100": {**_RADEON, "vendor": "HIP", "version": 60400000},
    "mp_31": {**_H100, "vendor": "MUSA", "version": 40000, "major": 3, "minor": 1},
}

_HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64)
)
_folder = TemporaryDirectory()
atexit.register(_folder.cleanup)


@cache
def _build(name):
    """It compiles only if each of the binding's parameters has the size that the header gives."""
    vendor, (header, backend, prefix, constants) = BY_NAME[name], HEADERS[name]
    include = BACKENDS / backend / "include"
    options = "-D__HIP_PLATFORM_AMD__", "-w", f"-I{include}"
    text = run("cc", *options, "-E", "-P", include / header).stdout  # With the current symbols.
    bodies, result = [], "hipError_t" if name == "HIP" else "CUresult"
    for function, bound in {**driver.FUNCTIONS, **vendor.own_functions}.items():
        symbol = vendor.symbol(function)
        wanted = prefix + symbol.removeprefix(vendor.prefix)
        declared = re.search(rf"{wanted}\((.*?)\);", text, re.DOTALL)[1]
        names = [] if declared == "void" else re.findall(r"(\w+)\s*(?:,|$)", declared)
        types = [] if bound == "void" else bound.split(", ")
        checks = "".join(
            f'_Static_assert(sizeof({each}) == {driver.ffi.sizeof(type)}, "{symbol}");'
            for each, type in zip(names, types, strict=True)
        )
        values = "".join(f"(uint64_t){each}, " for each in names)
        bodies.append(
            f"{result} {symbol}({declared}) {{ {checks} uint64_t values[] = {{{values}0}};"
            f' return hook("{function}", {len(names)}, values); }}'
        )
    source = Path(_folder.name, f"{name}.c")
    lines = [
        f"#include <{header}>",
        "int (*hook)(const char *, int, uint64_t *);",
        *(f"const int64_t known_{key} = {value};" for key, value in constants.items()),
        *bodies,
    ]
    source.write_text("\n".join(lines))
    run("cc", *options, "-shared", "-fPIC", source, "-o", source.with_suffix(".so"))
    return source.with_suffix(".so")


def _give(address, value, type=ctypes.c_uint64):
    type.from_address(address).value = value


class StandIn:
    """`calls` lists what was called. `failing` maps functions to the codes that they return."""

    def __init__(self, card="sm_90", *, memory=1 << 32, execute=None, **changes):
        self.card = {"devices": 1, "name": card, **CARDS[card], **changes}
        self.calls, self.failing, self.mistakes = [], {}, []
        self.memory, self.blocks, self.starts = memory, {}, []
        self.launched, self.execute = [], execute or (lambda *_: None)
        self.objects, self.context, self.captured, self.last_error = [None], 0, None, 0

        vendor = BY_NAME[self.card["vendor"]]
        path = shutil.copy(_build(vendor.name), Path(_folder.name, f"{next(_numbers)}.so"))
        library = ctypes.CDLL(path)
        self.known = {
            key: ctypes.c_int64.in_dll(library, f"known_{key}").value
            for key in HEADERS[vendor.name][3]
        }
        _hooks.append(hook := _HOOK(self._answer))  # Finalizers may call it at any later time.
        ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(hook, ctypes.c_void_p).value
        self.vendor = type("StandIn", (type(vendor),), {"libraries": (str(path),)})()

    def backend(self, trial=False):
        """The trial passes only where kernels are executed."""
        backend = Gpu([self.vendor])
        if not trial:
            backend.device._trial = None
        return backend

    def count(self, function):
        return sum(name == function for name, _ in self.calls)

    def holds(self, low, high):
        """Whether these addresses lie in one allocation."""
        start = self.starts[bisect_right(self.starts, low) - 1]
        return start <= low and high <= start + self.blocks[start].size

    def _answer(self, name, count, values):
        name, arguments = name.decode(), values[:count]
        self.calls.append((name, arguments))
        try:
            if code := self.failing.get(name):
                return code
            is_global = name.startswith(("Init", "Driver", "Device", "Get", "CtxGet", "CtxSet"))
            assert is_global or self.objects[self.context] == "context", f"{name} out of context"
            allowed = "Get", "LaunchKernel", "StreamEndCapture", "CtxGet", "CtxSet"
            assert self.captured is None or name.startswith(allowed), f"{name} in capture"
            code = getattr(self, "_" + re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower())(*arguments)
            self.last_error = code or self.last_error
            return code or 0
        except BaseException as mistake:
            self.mistakes.append(mistake)
            self._text = ctypes.create_string_buffer(repr(mistake)[-2000:].encode())
            return 999

    def _new(self, address, value):
        self.objects.append(value)
        _give(address, len(self.objects) - 1)

    _text = ctypes.create_string_buffer(b"the stand-in's error")

    def _get_error_string(self, code, text):
        _give(text, ctypes.addressof(self._text))

    def _get_last_error(self):
        self.last_error = 0

    def _init(self, flags):
        assert flags == 0

    def _driver_get_version(self, version):
        _give(version, self.card["version"], ctypes.c_int)

    def _device_get_count(self, count):
        _give(count, self.card["devices"], ctypes.c_int)

    def _device_get(self, device, ordinal):
        _give(device, ordinal, ctypes.c_int)

    def _device_get_name(self, name, length, device):
        _give(name, b"Stand-in", ctypes.c_char * length)

    def _device_get_attribute(self, value, attribute, device):
        (key,) = (key for key in _H100 if self.known[key] == attribute)
        _give(value, self.card[key], ctypes.c_int)

    def _get_device_properties(self, properties, device):
        ctypes.memset(properties, 0, self.known["properties_bytes"])
        name = f"{self.card['name']}:sramecc+:xnack-".encode()
        _give(properties + self.known["architecture_at"], name, ctypes.c_char * 256)

    def _device_primary_ctx_retain(self, context, device):
        self._new(context, "context")

    def _ctx_get_current(self, context):
        _give(context, self.context)

    def _ctx_set_current(self, context):
        self.context = context

    def _ctx_synchronize(self):
        pass

    def _mem_get_info(self, free, total):
        _give(free, self.memory)

    def _mem_alloc(self, address, nbytes):
        assert nbytes
        if nbytes > self.memory:
            return self.known["OUT_OF_MEMORY"]
        self.memory -= nbytes
        return _give(address, self._allocate(nbytes))

    def _allocate(self, nbytes):
        block = kp.HOST.allocate(nbytes)
        block[: 1 << 20] = 0xFF
        self.blocks[block.ctypes.data] = block
        insort(self.starts, block.ctypes.data)
        return block.ctypes.data

    def _mem_free(self, address):
        self.memory += self.blocks.pop(address).size
        self.starts.remove(address)

    def _mem_host_alloc(self, address, nbytes, flags):
        assert flags == self.known["HOST_MAPPED"]
        _give(address, self._allocate(nbytes))

    def _mem_host_get_device_pointer(self, address, host, flags):
        _give(address, host)

    def _memcpy_hto_d(self, destination, source, nbytes):
        assert self.holds(destination, destination + nbytes)
        ctypes.memmove(destination, source, nbytes)

    def _memcpy_dto_h(self, destination, source, nbytes):
        assert self.holds(source, source + nbytes)
        ctypes.memmove(destination, source, nbytes)

    def _module_load_data(self, module, image):
        """An image is the number of a variant, as `build` below makes it."""
        self._new(module, VARIANTS[int(ctypes.string_at(image))])

    def _module_get_function(self, function, module, name):
        assert ctypes.string_at(name).decode() == self.objects[module].kernel.__name__
        self._new(function, {"variant": self.objects[module], "shared": 48 << 10})

    def _func_set_attribute(self, function, attribute, value):
        assert attribute == self.known["MAX_DYNAMIC_SHARED"]
        self.objects[function]["shared"] = value

    def _launch_kernel(self, function, *rest):
        *geometry, shared, stream, parameters, extra = rest
        variant = self.objects[function]["variant"]
        assert geometry[1:] == [1, 1, variant.warps * self.card["warp"], 1, 1]
        assert geometry[0] > 0
        assert self.card["vendor"] == "HIP" or shared <= self.objects[function]["shared"]
        assert not extra
        launch = variant, geometry[0], _read_parameters(variant, parameters)
        if stream:
            assert self.objects[stream] == "stream"
            self.captured.append(launch)
        else:
            self._run(launch)

    def _run(self, launch):
        self.launched.append(launch)
        self.execute(self, *launch)

    def _stream_create(self, stream, flags):
        assert flags == self.known["STREAM_NON_BLOCKING"]
        self._new(stream, "stream")

    def _stream_begin_capture(self, stream, mode):
        assert (self.objects[stream], mode) == ("stream", self.known["CAPTURE_RELAXED"])
        self.captured = []

    def _stream_end_capture(self, stream, graph):
        self._new(graph, self.captured)
        self.captured = None

    def _graph_instantiate_with_flags(self, executable, graph, flags):
        self._new(executable, tuple(self.objects[graph]))

    def _graph_launch(self, executable, stream):
        assert isinstance(self.objects[executable], tuple)
        assert not stream
        for launch in self.objects[executable]:
            self._run(launch)

    def _graph_destroy(self, graph):
        assert self.objects[graph] is not None
        self.objects[graph] = None

    _graph_exec_destroy = _graph_destroy


_hooks, _numbers = [], count()
VARIANTS = []
_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


def build(variant, target, shared_bytes):
    """In place of the compiler's."""
    VARIANTS.append(variant)
    image = b"%d" % (len(VARIANTS) - 1)
    return driver.Binary(variant.kernel.__name__, image, variant.warps * target.warp, 50_000)


def _read_parameters(variant, parameters):
    """As the kernel would: its run-time arguments in order, and then two null pointers."""
    passed = [each for _, each in leaves(variant.parameters) if each.type != "constexpr"]
    types = [_C_TYPES.get(each.type, ctypes.c_uint64) for each in passed] + [ctypes.c_uint64] * 2
    places = (ctypes.c_uint64 * len(types)).from_address(parameters)
    *values, first, second = (t.from_address(at).value for t, at in zip(types, places, strict=True))
    assert first == second == 0
    assert all(value % 16 == 0 for each, value in zip(passed, values, strict=True) if each.round)
    return values
