"""Cross-compiles the kernels of the emulated check into the cache: LLVM is slow under qemu.

fill_cache.py TIER GUEST-TRIPLE MODELS-FOLDER
"""

import sys
from pathlib import Path
from unittest.mock import patch

import kernport as kp
from kernport.conformance import TABLE, check_case
from kernport_arm.plugin import Arm
from kernport_arm.tiers import TIERS
from kernport_jit import compiler
from kernport_jit.runtime.batch import Batch
from tests.emulated_check import all_logits

tier, triple, models = sys.argv[1:]
with (
    patch.object(compiler, "host_triple", lambda: triple),
    patch.object(compiler, "link", lambda name, code: 1),
    patch.object(Batch, "replay"),
    patch.object(Batch, "relocatable", return_value=None),
    kp.using(backend := Arm(TIERS[tier])),
):
    for case in TABLE:
        check_case(backend, case)
    all_logits(Path(models))
