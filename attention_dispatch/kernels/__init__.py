"""Triton and Gluon kernels. They know nothing of providers."""
