"""How an exported program asks whether its processor has a tier."""

from kernport_x86.tiers import Tier

# The words that the C below gathers, and each feature's place in them, from Intel's manual.
_LEAF_1_ECX, _LEAF_7_EBX, _LEAF_7_ECX, _LEAF_7_1_EAX = _WORDS = range(4)
_BITS = {
    "fma": (_LEAF_1_ECX, 12),
    "osxsave": (_LEAF_1_ECX, 27),
    "f16c": (_LEAF_1_ECX, 29),
    "bmi": (_LEAF_7_EBX, 3),
    "avx2": (_LEAF_7_EBX, 5),
    "bmi2": (_LEAF_7_EBX, 8),
    "avx512f": (_LEAF_7_EBX, 16),
    "avx512dq": (_LEAF_7_EBX, 17),
    "avx512bw": (_LEAF_7_EBX, 30),
    "avx512vl": (_LEAF_7_EBX, 31),
    "avx512vnni": (_LEAF_7_ECX, 11),
    "avxvnni": (_LEAF_7_1_EAX, 4),
    "avx512bf16": (_LEAF_7_1_EAX, 5),
}
_SAVES_YMM, _SAVES_ZMM = 0x06, 0xE6  # In XCR0, where the system says which registers it saves.

# `__builtin_cpu_supports` knows some of these names only in recent compilers.
_CHECK = """\
#include <cpuid.h>

static int processor_fits(void) {{
    const unsigned wanted[4] = {{{wanted}}}, saved = {saved:#x};
    unsigned found[4] = {{0}}, a, b, c, d;
    __get_cpuid(1, &a, &b, &found[0], &d);
    __get_cpuid_count(7, 0, &a, &found[1], &found[2], &d);
    __get_cpuid_count(7, 1, &found[3], &b, &c, &d);
    for (int i = 0; i < 4; i++)
        if (wanted[i] & ~found[i]) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & saved) == saved;
}}"""


def processor_check(tier: Tier) -> str:
    places = [_BITS[name] for name in ("osxsave", *tier.needs)]
    wanted = [sum(1 << bit for word, bit in places if word == each) for each in _WORDS]
    saved = _SAVES_ZMM if "avx512f" in tier.needs else _SAVES_YMM
    return _CHECK.format(wanted=", ".join(map(hex, wanted)), saved=saved)
