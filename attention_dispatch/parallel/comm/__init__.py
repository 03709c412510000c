"""Who holds which positions, and how ranks talk.

Agreed calls are kept by the process groups and every rank's note, which under the ring names a structured
mask's identity. Under NCCL their hashes wait for the group's earlier transfers, and not for the model's other
work.
"""
