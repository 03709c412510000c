"""Calls a library that ignores the current CUDA stream."""

import torch

from attention_dispatch.backends.lowering.call import Answer, Attend, LibraryCall


def on_default_stream(attend: Attend, call: LibraryCall) -> Answer:
    """The whole call moves there, since the library's torch ops would otherwise race with its kernels."""
    device = call.query.device
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if current == default:
        return attend(call)
    default.wait_stream(current)
    with torch.cuda.stream(default):
        answer = attend(call)
    current.wait_stream(default)
    for result in answer:
        if result is not None:  # Or the default stream could reuse its memory while the caller's reads it.
            result.record_stream(current)
    return answer
