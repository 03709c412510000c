"""The options of `fp8` and `fp8_emulated`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    qk: Literal["int8", "fp8"] = Field(
        "int8", description="The format of queries and keys. Probabilities and values are always FP8."
    )
    min_seq: int = Field(2048, ge=0, description="Shorter queries run on the exact path, with no warning.")
    repair_tau: float = Field(
        -1.0,
        allow_inf_nan=False,
        description="Tiles with a probability at or above this are computed in 16 bits. Negative is off.",
    )
