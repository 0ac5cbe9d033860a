"""NEON, dotprod, i8mm and SVE kernels for kernport."""
