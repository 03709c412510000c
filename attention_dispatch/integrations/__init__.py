"""Ways in for code that knows nothing of us: SDPA itself, nn.Transformer, transformers and diffusers."""

# Ours in other libraries' tables. Some transformers models refuse, or treat specially, a name with "sdpa" or
# "flash" in it.
NAME = "attention_dispatch"
