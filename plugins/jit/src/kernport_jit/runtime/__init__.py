"""Runs compiled kernels. Nothing here needs LLVM."""
