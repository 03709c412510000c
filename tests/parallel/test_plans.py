"""Plans that users write, on a small model with self, cross and joint attention."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attention_dispatch import InvalidArguments, apply_provider, install, record
from attention_dispatch.parallel import CPAttention, CPInput, CPOutput, ParamId, apply_context_parallel
from attention_dispatch.scope.state import state
from tests.parallel.models import MODEL_ROUNDING, check_model
from tests.parallel.worlds import SETUPS, mesh, on_ranks
from tests.reference import relative_error


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key_value = nn.Linear(24, 24), nn.Linear(24, 48)

    def forward(self, x, memory=None, prefix=None):
        x = x if prefix is None else torch.cat([prefix, x], 1)
        qkv = (3 * self.query(x), *self.key_value(x if memory is None else memory).chunk(2, -1))
        out = F.scaled_dot_product_attention(*[t.unflatten(2, (6, 4)).transpose(1, 2) for t in qkv])
        return x + out.transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.cross, self.joint = Attention(), Attention(), Attention()
        self.layers = nn.ModuleList([Attention()])

    def forward(self, x, text):
        text = self.encoder(text)
        both = self.joint(self.cross(self.layers[0](x), text), prefix=text)
        text, x = both.split([text.shape[1], x.shape[1]], 1)
        return x * text.mean(1, keepdim=True), text


PLAN = {
    "": [{ParamId("x"): CPInput(1, 3)}, CPOutput(1, 3), None],
    "encoder": CPAttention(whole="all"),
    "cross": CPAttention(whole="keys"),
    "joint": CPAttention(whole_prefix=ParamId("prefix")),
}


def inputs():
    return {"x": torch.randn(2, 101, 24).requires_grad_(), "text": torch.randn(2, 7, 24).requires_grad_()}


@pytest.mark.parametrize("size, strategy", SETUPS)
@on_ranks
def test_outputs_and_all_gradients(size, strategy):
    check_model(Model(), inputs(), strategy, "zigzag", plan=PLAN)


@on_ranks(size=2)
def test_an_argument_is_found_by_name_or_position_however_it_is_passed():
    install()
    model, (x, text) = Model(), inputs().values()
    expected = model(x, text)[0]
    for key in (ParamId("x"), ParamId(index=0), ParamId("x", 0), "x", 0):
        handle = apply_context_parallel(model, mesh(), {**PLAN, "": [{key: CPInput(-2)}, CPOutput(1)]})
        for out, _ in (model(x, text), model(text=text, x=x)):
            assert relative_error(out, expected) < MODEL_ROUNDING
        handle.remove()


@on_ranks(size=2)
def test_the_model_still_copies_compiles_takes_a_provider_and_can_be_restored():
    install()
    model, (x, text) = Model(), inputs().values()
    expected, names = model(x, text)[0], list(model.state_dict())
    handle = apply_context_parallel(model, mesh(), PLAN)
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert relative_error(compiled(x, text)[0], expected) < MODEL_ROUNDING
    first = list(graphs)
    compiled(x, text)
    assert graphs == first and any("linear" in graph.code for graph in graphs)
    apply_provider(model, "native_math")
    twin = copy.deepcopy(model)
    handle.remove()
    handle.remove()
    for each, heads in [(twin, {3, 6}), (model, {6})]:
        with record() as calls:
            assert relative_error(each(x, text)[0], expected) < MODEL_ROUNDING
        assert {(call.provider, call.query_shape[1]) for call in calls} == {("native_math", n) for n in heads}
        assert list(each.state_dict()) == names


@on_ranks(size=2)
def test_a_mistaken_plan_is_named_and_changes_nothing():
    install()
    model = Model()
    for plan, message in [
        ({"crosss": CPOutput(1)}, "no submodule; did you mean 'cross'"),
        ({"layers": CPOutput(1)}, r"name its children: 'layers.\*'"),
        ({"cross": CPOutput(1), "layers.*": {"hidden": CPInput(1)}}, "its arguments are x, memory, prefix"),
        ({"": CPInput(1)}, "give it {ParamId: CPInput}"),
        ([CPOutput(1)], "pass a dict"),
    ]:
        with pytest.raises(InvalidArguments, match=message):
            apply_context_parallel(model, mesh(), plan)
        assert not any("forward" in vars(each) for each in model.modules())
    apply_context_parallel(model, mesh(), {"": {"x": CPInput(1, 4)}})
    with pytest.raises(
        InvalidArguments, match=r"argument x of Model is \(2, 101, 24\), but the plan expects 4"
    ):
        model(**inputs())
    assert state.interceptor is None
    with pytest.raises(InvalidArguments, match="already context parallel"):
        apply_context_parallel(model, mesh(), PLAN)
