"""What Linux says of the vector unit."""

import ctypes
import sys
from enum import IntFlag

import kernport as kp
from kernport_jit.host import process_architecture
from kernport_jit.kernel import Routine
from kernport_jit.language import Pointer, Value, finish, i64, intrinsic

# From the kernel's asm/hwprobe.h, asm/unistd.h and linux/auxvec.h.
_SYS_RISCV_HWPROBE, _KEY_IMA_EXT_0, _AT_HWCAP = 258, 4, 16
_HWCAP_V = 1 << ord("V") - ord("A")

_CHECK_IN_C = """\
#include <sys/auxv.h>
#include <unistd.h>

static int processor_fits(void) {{
    int64_t pair[2] = {{{key}, 0}};
    unsigned long vector_bytes;
    if (syscall({hwprobe}, pair, 1L, 0L, 0L, 0L) || ~pair[1] & {wanted:#x}) return 0;
    if (!(getauxval({hwcap}) & {v:#x})) return 0;
    /* On shorter registers than it was made for, the code would be silently wrong. */
    __asm__ volatile("csrr %0, 0xc22" : "=r"(vector_bytes)); /* vlenb */
    return 8 * vector_bytes >= {bits};
}}"""


class Extension(IntFlag):
    V = 1 << 2
    ZVFH = 1 << 30


def extensions() -> Extension:
    """Those that every core has, and that this process may use."""
    if ((architecture := process_architecture()), sys.platform) != ("riscv64", "linux"):
        raise kp.Unsupported(f"it needs Linux on riscv64, and this is {architecture}")
    libc = ctypes.CDLL(None)
    libc.getauxval.restype = ctypes.c_ulong
    # HWCAP alone will not do: some vendors' kernels set V for the incompatible draft 0.7.1.
    # Nor will hwprobe alone: it reports V even where the system has turned it off for a process.
    pair = (ctypes.c_int64 * 2)(_KEY_IMA_EXT_0, 0)
    one_pair_on_all_cores = map(ctypes.c_long, (1, 0, 0, 0))
    failed = libc.syscall(ctypes.c_long(_SYS_RISCV_HWPROBE), pair, *one_pair_on_all_cores)
    if failed or not libc.getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_V:
        return Extension(0)
    return Extension(pair[1] & (Extension.V | Extension.ZVFH).value)


def in_c(wanted: int, bits: int) -> str:
    """The same questions, for an exported program to ask."""
    linux = {"hwprobe": _SYS_RISCV_HWPROBE, "key": _KEY_IMA_EXT_0, "hwcap": _AT_HWCAP}
    return _CHECK_IN_C.format(wanted=int(wanted), bits=bits, v=_HWCAP_V, **linux)


@Routine
def vector_bits(_words: Pointer, _first: Value, _second: Value) -> None:
    """VLEN, which only the hardware can tell. LLVM's vscale counts it in units of 64."""
    finish(intrinsic("llvm.vscale.i64", i64) * 64)
