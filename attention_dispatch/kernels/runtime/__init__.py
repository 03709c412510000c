"""Compiles kernels with Triton, and launches them through the CUDA driver. It needs no C compiler.

A pass's host code runs once on `Buffer`s, which are layouts with no memory. That gives a `Program` of
allocations and launches, which lacks only addresses. The host code also runs on symbolic `Size`s, whose notes
become a formula that gives the program for a new length, as decoding needs on each step.

So a kernel's host code has rules:

- It sees only `Buffer`s, which have a small part of a tensor's interface and no contents. Start a kernel with
  `launch`, and torch code with `apply`.
- It is pure, since most calls never run it.
- A size may be a `Size`, which takes arithmetic and comparisons, but can't be hashed or used as an index.
  `fixed` gives its value, and ties the formula to it: use that for head sizes, never for lengths.
- `signature.py` says what a binary is specialised on, and how a parameter opts out.

This rests on how Triton passes parameters. `binary.py` checks each kernel's against the driver (12.4 or
later) as it loads, and a mismatch is a failed kernel.
"""
