"""Who holds which positions, and how ranks talk."""
