"""A kernport backend over a system CBLAS: OpenBLAS, BLIS, MKL or Accelerate."""
