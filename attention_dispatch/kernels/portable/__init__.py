"""Plain-Triton attention for sm80 and later, with every feature that a `Problem` can hold.

`forward`, `forward_8bit` and `backward` are the entry points; the other files are their parts.

When you change them, read the TTGIR in Triton's cache as well as the SASS. A `convert_layout` of the scores
inside a loop, or a load of keys that is not an asynchronous copy, is the usual cause of a slow kernel.

- A forward loads its masks before its first product. Otherwise the softmax takes their layout.
- A loop starts at 0. With a computed start, Triton 3.7 forgets the alignment of what it loads.
- At head size 512, both warpgroups of a program compute the same scores. Sharing the output's columns between
  programs costs as much.
- Adding dQ atomically from the key's kernel saves two products of seven, but spills, and gains nothing.
"""
