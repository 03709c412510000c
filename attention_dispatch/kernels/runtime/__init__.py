"""Compiles kernels with Triton, and launches them through the CUDA driver. It needs no C compiler."""
