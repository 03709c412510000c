"""The causal linear attention family: one entry point, and its providers."""
