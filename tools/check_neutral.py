"""Fails if code that belongs to no architecture names one, or asks which one it is on."""

import re
import sys
from pathlib import Path

NEUTRAL = ["core/src", "plugins/*/src"]
#: It asks on behalf of the plugins, and acts on no answer.
ASKS = "plugins/jit/src/kernport_jit/host.py"
NAMES = re.compile(
    r"(?<![a-z])(x86|amd64|avx|sse\d|vnni|arm(64|v\d)?|aarch64|neon|sve2?|risc-?v|rvv|cuda|hip|musa"
    r"|platform\.(machine|processor)|uname|process_architecture)(?![a-z])",
    re.IGNORECASE,
)

root = Path(__file__).parents[1]
found = [
    f"{file.relative_to(root)}:{number}: {line.strip()}"
    for folder in NEUTRAL
    for file in sorted(root.glob(f"{folder}/**/*.py"))
    if file != root / ASKS
    for number, line in enumerate(file.read_text("utf-8").splitlines(), 1)
    if NAMES.search(line)
]
sys.exit("\n".join(["Only an architecture's own plugin may name it:", *found]) if found else 0)
