"""Sorts masks into empty, full and partial tiles, and lists the tiles that each block of work visits."""
