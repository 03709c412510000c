"""An `except` that caught SDPA's error for a bad call catches the dispatcher's."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_dispatch import InvalidArguments, attention_dispatch, explain
from attention_dispatch.backends.native import sdpa

Q, K = torch.ones(2, 4, 5, 8), torch.ones(2, 4, 6, 8)
TENSORS = {
    "none": None,
    "list": [1.0],
    "scalar": torch.ones(()),
    "vector": torch.ones(8),
    "other head size": torch.ones(2, 4, 6, 7),
    "other batch": torch.ones(3, 4, 6, 8),
    "three heads": torch.ones(2, 3, 6, 8),
    "two heads": torch.ones(2, 2, 6, 8),
    "half": K.half(),
    "integer": K.long(),
    "complex": K.cfloat(),
    "meta": K.to("meta"),
}
MASKS = {
    "list": [[True]],
    "bool": True,
    "number": 0.1,
    "array": torch.ones(5, 6).numpy(),
    "integer": torch.ones(5, 6, dtype=torch.int64),
    "too wide": torch.ones(5, 7),
    "bool, too wide": torch.ones(5, 7, dtype=torch.bool),
    "five dimensions": torch.ones(3, 2, 4, 5, 6),
    "vector": torch.ones(7),
}
CHANGES = {
    **{
        f"{', '.join(names)}: {kind}": dict.fromkeys(names, tensor)
        for kind, tensor in TENSORS.items()
        for names in (["query"], ["key"], ["value"], ["key", "value"], ["query", "key", "value"])
    },
    **{f"attn_mask: {kind}": {"attn_mask": mask} for kind, mask in MASKS.items()},
    **{
        f"{name}: {value!r}": {name: value}
        for name in ("scale", "dropout_p")
        for value in ("a", None, [0.5], torch.ones(3), 1j, 2.0)
    },
    "unknown keyword": {"causal": True},
}


def raised(function, arguments):
    try:
        function(**arguments)
    except Exception as error:
        return error
    return None


@pytest.mark.filterwarnings("ignore::attention_dispatch.FallbackWarning")
# With `is_causal` beside a mask, `auto` builds a request on the CPU too, as it does for any mask on a GPU.
@pytest.mark.parametrize(
    "extra", [{}, {"enable_gqa": True}, {"attn_mask": torch.ones(1, 1), "is_causal": True}]
)
@pytest.mark.parametrize("provider", ["auto", "native_math"])
def test_the_error_is_of_sdpas_type(provider, extra):
    refused, missed = 0, {}
    for name, change in CHANGES.items():
        arguments = {"query": Q, "key": K, "value": K, **extra, **change}
        if (theirs := raised(sdpa, {**arguments, "is_causal": False})) is not None:
            refused += 1
            ours = raised(attention_dispatch, {**arguments, "provider": provider})
            if not isinstance(ours, type(theirs)):
                missed[name] = (theirs, ours)
    assert refused > len(CHANGES) / 2
    assert not missed


def test_it_is_still_an_invalid_arguments():
    for change in ({"key": TENSORS["other batch"]}, {"attn_mask": [[True]]}, {"scale": "a"}):
        with pytest.raises(InvalidArguments):
            attention_dispatch(**{"query": Q, "key": K, "value": K, **change}, provider="native_math")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "change, message",
    [
        ({"value": K[:, :, :3]}, "same length"),
        ({"key": K[:, :, :3]}, "same length"),
        ({"attn_mask": torch.ones(5, 6, device="meta")}, "move the mask"),
    ],
)
def test_auto_refuses_what_sdpas_cpu_kernel_would_misread(change, message, compiled):
    torch.compiler.reset()
    attend = torch.compile(attention_dispatch, backend="eager") if compiled else attention_dispatch
    with pytest.raises(InvalidArguments, match=message):
        attend(**{"query": Q, "key": K, "value": K, **change})


# A request can be made of each, though SDPA may not take it.
AWKWARD = {
    "none": {},
    "half mask": {"attn_mask": torch.ones(5, 6).half()},
    "double mask": {"attn_mask": torch.ones(5, 6).double()},
    "mask of keys": {"attn_mask": torch.ones(6)},
    "mask that adds a dimension": {"query": Q[0], "key": K[0], "value": K[0], "attn_mask": Q[:1, :1, :, :6]},
    "is_causal of 1": {"is_causal": 1},
    "no heads to group": {"query": Q[0, 0], "key": K[0, 0], "value": K[0, 0], "enable_gqa": True},
    "one query head": {"query": Q[:, :1], "enable_gqa": True},
    "narrow values": {"value": K[..., :4]},
    "narrow values, mask and causal": {"value": K[..., :4], "attn_mask": Q[..., :6], "is_causal": True},
    "dropout": {"dropout_p": 0.5},
    "float8": dict.fromkeys(("query", "key", "value"), K.to(torch.float8_e4m3fn)),
}
SETTINGS = {
    "default": nullcontext,
    "autocast": lambda: torch.autocast("cpu"),
    "no math": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("provider", ["auto", "native"])
def test_explain_raises_if_and_as_the_call_does(provider, setting):
    refused, differences = 0, {}
    for name, change in {**CHANGES, **AWKWARD}.items():
        arguments = {"query": Q, "key": K, "value": K, **change, "provider": provider}
        with SETTINGS[setting]():
            of_call, of_explain = raised(attention_dispatch, arguments), raised(explain, arguments)
        refused += of_call is not None
        if not isinstance(of_explain, type(of_call)):
            differences[name] = (of_call, of_explain)
    assert len(CHANGES) / 2 < refused < len(CHANGES) + len(AWKWARD)
    assert not differences
