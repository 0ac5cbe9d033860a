"""Kernels compiled ahead of time into a shared library, for machines that have no LLVM."""
