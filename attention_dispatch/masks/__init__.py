"""Structured masks for `attn_mask`."""
