"""Ways in for code that knows nothing of us: SDPA itself, nn.Transformer, transformers and diffusers."""
