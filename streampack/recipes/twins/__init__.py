"""Kernels that run in C, and give the bytes of their twins in `kernels`. Importing them imports no numpy."""
