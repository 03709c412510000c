"""Files that a new interpreter runs before the user's code. They must not import torch early."""
