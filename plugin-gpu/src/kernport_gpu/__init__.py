"""Triton kernels for GPUs, launched through the driver of each vendor."""
