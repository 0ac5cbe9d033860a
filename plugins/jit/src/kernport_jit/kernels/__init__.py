"""The kernels, written once for every instruction set.

Each module holds kernels, which are compiled, and the plain functions that launch them.
"""
