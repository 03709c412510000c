"""One SDPA-shaped function for every attention backend."""
