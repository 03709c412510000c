"""A provider named `chunked`: attention in plain PyTorch, a few query rows at a time."""

import torch
from pydantic import BaseModel, PositiveInt

from attention_dispatch.request import Request, Result


class Options(BaseModel):
    rows: PositiveInt = 128


def decline(request: Request, options: Options) -> str | None:
    # List what is honoured, and whatever a later release adds is declined too.
    if extra := request.features - {"causal", "grad"}:
        return f"can't honour {', '.join(sorted(extra))}; use provider 'auto'"
    return None


def run(request: Request, options: Options) -> Result:
    query, key, value = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in request.qkv)
    parts = []
    for start in range(0, request.q_len, options.rows):
        scores = query[:, :, start : start + options.rows] @ key.mT * request.scale
        if "causal" in request.features:
            scores = scores + torch.full_like(scores, -torch.inf).triu(start + 1)
        parts.append(scores.softmax(-1) @ value)
    return Result(torch.cat(parts, 2).to(request.dtype))
