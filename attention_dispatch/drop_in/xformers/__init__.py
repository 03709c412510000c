"""`xformers`, of which this has the attention in `ops`."""

from attention_dispatch.drop_in.missing import missing_names
from attention_dispatch.drop_in.xformers import ops

__version__ = "0.0.35"
__all__ = ["ops"]
__getattr__ = missing_names("xformers")
