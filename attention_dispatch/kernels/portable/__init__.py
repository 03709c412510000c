"""Plain-Triton attention for sm80 and later, with every feature that a `Problem` can hold.

`forward`, `forward_8bit` and `backward` are the entry points; the other files are their parts.
"""
