"""Times providers against SDPA, for `attention-dispatch bench`."""
