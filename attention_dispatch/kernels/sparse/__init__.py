"""Attention over the blocks that carry weight, chosen from the queries and keys themselves."""
