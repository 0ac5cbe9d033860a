"""What the operating system says that the processor has, under LLVM's names.

LLVM's own answer will not do: it reads /proc/cpuinfo, which an emulator may take from its host.
"""

import ctypes
import sys

# From the kernel's asm/hwcap.h, linux/auxvec.h and linux/prctl.h.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_FP, _ASIMD, _FPHP, _ASIMDHP, _ASIMDDP, _SVE = (1 << bit for bit in (0, 1, 9, 10, 20, 22))
_SVEI8MM, _I8MM = 1 << 9, 1 << 13
_PR_SVE_GET_VL, _PR_SVE_VL_LEN_MASK = 51, 0xFFFF

_IN_HWCAP = {"neon": _FP | _ASIMD, "fullfp16": _FPHP | _ASIMDHP, "dotprod": _ASIMDDP}

_CHECK_IN_C = """\
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/prctl.h>
#endif

static int processor_fits(void) {{
#ifdef __linux__
    const unsigned long first = {first:#x}, second = {second:#x};
    const int sve_bytes = {sve_bytes}; /* Code for SVE is right at one length alone. */
    if (~getauxval({hwcap}) & first || ~getauxval({hwcap2}) & second) return 0;
    if (sve_bytes) return (prctl({get_length}, 0UL, 0UL, 0UL, 0UL) & {mask:#x}) == sve_bytes;
#endif
    return 1;
}}"""

_SYSCTLS = {
    "fullfp16": b"hw.optional.arm.FEAT_FP16",
    "dotprod": b"hw.optional.arm.FEAT_DotProd",
    "i8mm": b"hw.optional.arm.FEAT_I8MM",
}

# From winnt.h: PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE and its like.
_PF_DP, _PF_SVE_I8MM, _PF_I8MM, _PF_FP16 = 43, 57, 66, 67


def features() -> set[str]:
    """With SVE comes its length, as "sve256". Systems that are not asked all promise NEON."""
    system: str = sys.platform
    if system in ("linux", "android"):
        return _on_linux(ctypes.CDLL(None))
    if system == "win32":
        return _on_windows(ctypes.CDLL("kernel32"))
    return _on_macos(ctypes.CDLL(None)) if system == "darwin" else {"neon"}


def in_c(needs: set[str], vscale: int | None) -> str:
    """The same questions of Linux, for an exported program to ask."""
    return _CHECK_IN_C.format(
        first=sum(bits for name, bits in {**_IN_HWCAP, "sve": _SVE}.items() if name in needs),
        second=(_I8MM | _SVEI8MM * ("sve" in needs)) * ("i8mm" in needs),
        sve_bytes=16 * (vscale or 0),
        hwcap=_AT_HWCAP,
        hwcap2=_AT_HWCAP2,
        get_length=_PR_SVE_GET_VL,
        mask=_PR_SVE_VL_LEN_MASK,
    )


def _on_linux(libc: ctypes.CDLL) -> set[str]:
    libc.getauxval.restype = ctypes.c_ulong
    first, second = (libc.getauxval(ctypes.c_ulong(key)) for key in (_AT_HWCAP, _AT_HWCAP2))
    found = {name for name, bits in _IN_HWCAP.items() if first & bits == bits}
    if second & _I8MM:
        found.add("i8mm")
    # SVE2's bit is no guide: some guests have it without SVE. LLVM has one name for both i8mms.
    if first & _SVE and bool(second & _I8MM) <= bool(second & _SVEI8MM):
        length = libc.prctl(_PR_SVE_GET_VL, *map(ctypes.c_ulong, (0, 0, 0, 0)))
        if length > 0:
            found |= {"sve", f"sve{8 * (length & _PR_SVE_VL_LEN_MASK)}"}
    return found


def _on_macos(libc: ctypes.CDLL) -> set[str]:
    def holds(name: bytes) -> bool:
        answer = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(answer))
        where = ctypes.pointer(answer), ctypes.pointer(size)
        return libc.sysctlbyname(name, *where, None, ctypes.c_size_t(0)) == 0 and answer.value != 0

    return {"neon", *(feature for feature, name in _SYSCTLS.items() if holds(name))}


def _on_windows(kernel32: ctypes.CDLL) -> set[str]:
    """Windows denies whatever it is too old to know of, and does not tell SVE's length."""
    present = kernel32.IsProcessorFeaturePresent
    answers = {
        # Windows has known of the dot product for longer. Its cores with that all have halves too.
        "fullfp16": present(_PF_FP16) or present(_PF_DP),
        "dotprod": present(_PF_DP),
        "i8mm": present(_PF_I8MM) or present(_PF_SVE_I8MM),
    }
    return {"neon", *(feature for feature, answer in answers.items() if answer)}
