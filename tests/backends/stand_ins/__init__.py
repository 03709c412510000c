"""Strict stand-ins, on the CPU, for the libraries that need a GPU.

Each has the real signature and the real conventions, traps included. Where the real library would misread its
input, the stand-in fails an assertion. A library is a dict from module names to their attributes.
"""

from tests.backends.stand_ins import fla, flash, hub, sage, transformer_engine, xformers

LIBRARIES = {
    "flash_2": flash.FLASH_2,
    "flash_3": flash.FLASH_3,
    "flash_3_no_192": flash.FLASH_3_NO_192,
    "flash_3_old": flash.FLASH_3_OLD,
    "fa3_fwd": flash.FA3_FWD,
    "flash_4": flash.FLASH_4,
    "xformers": xformers.XFORMERS,
    "xformers_over_mslk": xformers.OVER_MSLK,
    "xformers_without_mslk": xformers.WITHOUT_MSLK,
    "transformer_engine": transformer_engine.TRANSFORMER_ENGINE,
    "sage_1": sage.SAGE_1,
    "sage_2": sage.SAGE_2,
    "kernels": hub.KERNELS,
    "fla": fla.FLA,
}

# Each provider, with each library that can stand behind it.
PAIRS = [
    *((provider, "flash_2") for provider in ("flash", "flash_varlen")),
    *(("flash_3", library) for library in ("flash_3", "flash_3_old", "fa3_fwd")),
    *((name, name) for name in ("flash_4", "xformers", "transformer_engine", "fla")),
    *((provider, library) for provider in ("sage", "sage_varlen") for library in ("sage_1", "sage_2")),
    *((kernel.replace("sageattn", "sage"), "sage_2") for kernel in sage.KERNELS),
    *((provider, "kernels") for provider in ("flash_hub", "flash_3_hub", "sage_hub")),
]
