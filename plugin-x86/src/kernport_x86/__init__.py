"""AVX2, AVX-VNNI and AVX-512 kernels for kernport."""
