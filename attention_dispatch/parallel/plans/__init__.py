"""Where a model's tensors are split and gathered."""
