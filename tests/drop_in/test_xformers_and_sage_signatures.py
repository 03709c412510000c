"""Each function takes the arguments that `scripts/record_signatures.py` read in the real one's source."""

import inspect
import json
from operator import attrgetter

import pytest

from attention_dispatch.drop_in import sageattention
from attention_dispatch.drop_in.xformers import ops
from tests.paths import ROOT

RECORDED = json.loads((ROOT / "tests/backends/stand_ins/signatures.json").read_text())
MODULES = {
    "xformers": ops,
    "xformers_indexing": ops,
    "xformers_unbind": ops,
    "xformers_biases": ops.fmha.attn_bias,
    "sage_2": sageattention,
}
LEFT_OUT = ("origin", "memory_efficient_attention_forward_requires_grad")


@pytest.mark.parametrize(
    ("key", "name"), [(key, name) for key in MODULES for name in RECORDED[key] if name not in LEFT_OUT]
)
def test_the_signature_is_the_real_one(key, name):
    function = attrgetter(name)(MODULES[key])
    parameters = inspect.signature(getattr(function, "__func__", function)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({RECORDED[key][name]})"
