"""RISC-V Vector 1.0 kernels for kernport, compiled ahead of time."""
