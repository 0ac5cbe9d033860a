"""Finds a product's inner loop in assembly, and has llvm-mca estimate its cycles."""

import re
import subprocess
from dataclasses import dataclass

_ITERATIONS = 200
_LABEL = re.compile(r"([.\w$]+):")
_STACK = re.compile(r"\[sp\b|\(sp\)|, sp\b")
_VECTOR_TYPE = re.compile(r"vseti?vli\s.*, (e\d+), (mf?\d)")


@dataclass(frozen=True)
class Multiply:
    """How a loop multiplies: a pattern for the instruction, and the products that each makes."""

    pattern: str
    products: int

    def count(self, lines: list[str]) -> int:
        return self.products * sum(bool(re.match(self.pattern, line)) for line in lines)


@dataclass(frozen=True)
class Loop:
    """One pass, with any loop inside it written out."""

    lines: list[str]
    products: int
    #: On RISC-V, the element width and the register grouping with which the pass begins.
    vector_type: tuple[str, ...]

    @property
    def spills(self) -> int:
        """Instructions that address the stack."""
        return sum(bool(_STACK.search(line)) for line in self.lines)

    def products_per_cycle(self, triple: str, cpu: str) -> float:
        settings = zip(("SEW", "LMUL"), self.vector_type, strict=False)
        header = [f"# LLVM-MCA-RISCV-{name} {value.upper()}" for name, value in settings]
        report = subprocess.run(
            ["llvm-mca", f"-mtriple={triple}", f"-mcpu={cpu}", f"-iterations={_ITERATIONS}"],
            input="\n".join([*header, *self.lines]),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout
        (cycles,) = re.findall(r"Total Cycles:\s+(\d+)", report)
        return self.products * _ITERATIONS / int(cycles)


def inner_loop(assembly: str, function: str, multiply: Multiply, block: int = 0) -> Loop:
    """The innermost loop that multiplies most, in the functions whose names match.

    If it makes fewer products than a `block` has, the loop round it counts too.
    """
    lines, loops = _parse(assembly, function)
    innermost = [loop for loop in loops if not any(_holds(loop, other) for other in loops)]
    inner = max(innermost, key=lambda loop: multiply.count(lines[loop]))
    outer, trips = inner, max(1, block // multiply.count(lines[inner]))
    if trips > 1:
        around = (loop for loop in loops if _holds(loop, inner))
        outer = min(around, key=lambda loop: loop.stop - loop.start)
    body = lines[outer.start : inner.start] + lines[inner] * trips + lines[inner.stop : outer.stop]
    vector_types = _VECTOR_TYPE.findall("\n".join(lines[: outer.stop]))
    return Loop(body, multiply.count(body), vector_types[-1] if vector_types else ())


def _parse(assembly: str, function: str) -> tuple[list[str], list[slice]]:
    """The instructions, and the span of each branch backwards."""
    lines: list[str] = []
    labels, loops, wanted = {}, [], False
    for line in assembly.splitlines():
        line = re.sub(r"//.*|(^|\s)#(\s.*|[A-Z_]+)$", "", line).strip()
        if label := _LABEL.fullmatch(line):
            labels[label[1]] = len(lines)
            if not line.startswith("."):
                wanted, labels = bool(re.search(function, line)), {}
        elif wanted and line and not line.startswith("."):
            lines.append(line)
            if (target := line.split()[-1]) in labels:
                loops.append(slice(labels[target], len(lines)))
    return lines, loops


def _holds(outer: slice, inner: slice) -> bool:
    return outer != inner and outer.start <= inner.start and inner.stop <= outer.stop
