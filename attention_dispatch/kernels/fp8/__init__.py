"""What every 8-bit kernel shares: constants, the quantiser, and the plain PyTorch twin."""
