"""Text, files, timing and patching. Nothing here knows of attention."""
