"""What the user chose: blocks, modules, settings and chains, and who records the calls."""
