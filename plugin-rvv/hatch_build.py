"""Cross-compiles the kernels into the wheel, because the board has no LLVM."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The siblings come from the sdist or the checkout, so that none is looked for in a package index.
SOURCES = "src", "siblings", "../core/src", "../plugins/jit/src"


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = Path(tempfile.mkdtemp())
        if version == "editable":
            return
        sys.path[:0] = [str(Path(self.root, source).resolve()) for source in SOURCES]
        from kernport_jit.prebuilt.build import build_libraries
        from kernport_rvv.detection import vector_bits
        from kernport_rvv.tiers import TIERS

        build_libraries(self.folder, TIERS.values(), [vector_bits])
        build_data["force_include"][str(self.folder)] = "kernport_rvv/compiled"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.folder)
