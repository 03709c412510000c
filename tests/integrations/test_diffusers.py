import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

from attention_dispatch import attention_provider, masks, record
from tests.integrations.comparing import EXACT, assert_close, assert_served, dispatching, with_gradients
from tests.integrations.tiny import DENOISERS

pytestmark = pytest.mark.slow


def run(model, inputs):
    return with_gradients(model, model(**inputs).sample)


@pytest.mark.parametrize("provider", EXACT)
@pytest.mark.parametrize("kind", DENOISERS)
def test_outputs_and_gradients_equal_the_unpatched_models(kind, provider):
    model, inputs, count = DENOISERS[kind]()
    expected = run(model, inputs)
    with dispatching(provider) as calls:
        assert_close(run(model, inputs), expected)
    assert_served(calls, provider, count)


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_named_backend_dispatches_without_sdpa(kind, monkeypatch):
    model, inputs, count = DENOISERS[kind]()
    expected = run(model, inputs)
    with dispatching("native_math") as calls, monkeypatch.context() as patch:
        patch.delattr(torch.nn.functional, "scaled_dot_product_attention")
        model.set_attention_backend("attention_dispatch")
        assert_close(run(model, inputs), expected)
    assert_served(calls, "native_math", count)


@pytest.mark.parametrize("structured", [False, True])
def test_the_named_backend_takes_key_masks_and_returns_lse_in_diffusers_layout(installed, structured):
    torch.manual_seed(0)
    q_blhd, k_blhd, v_blhd = (torch.randn(2, length, 3, 8) for length in (2, 5, 5))
    keep = torch.tensor([[True, True, True, False, False], [False, True, True, True, True]])
    scores = torch.einsum("bqhd,bkhd->bqhk", q_blhd.double(), k_blhd.double()) * 0.3
    scores = scores.masked_fill(~keep[:, None, None], -torch.inf)
    expected = torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), v_blhd.double()), scores.logsumexp(-1)
    mask = masks.key_padding(keep) if structured else keep
    with attention_backend("attention_dispatch"):
        result = dispatch_attention_fn(
            q_blhd, k_blhd, v_blhd, mask, scale=0.3, attention_kwargs={"return_lse": True}
        )
    assert_close(result, expected)


@pytest.mark.parametrize("backend", ["native", "attention_dispatch"])
def test_compiled_blocks_follow_the_provider(installed, backend):
    model, inputs, _ = DENOISERS["wan"]()
    expected = run(model, inputs)
    model.set_attention_backend(backend)
    graphs = []
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for provider in ("native", "native_math"):
        graphs.clear()
        with attention_provider(provider):
            assert_close(run(model, inputs), expected)
        assert {"scaled_dot_product_attention" in graph.code for graph in graphs} == {provider == "native"}


@pytest.mark.parametrize("kind", DENOISERS)
def test_gradient_checkpointing_recomputes_on_the_provider_after_the_block(installed, kind):
    model, inputs, count = DENOISERS[kind]()
    expected = run(model, inputs)
    model.enable_gradient_checkpointing()
    with record() as calls:
        with attention_provider("native_math"):
            output = model(**inputs).sample
        assert_close(with_gradients(model, output), expected)
    assert {call.provider for call in calls} == {"native_math"}
    assert len(calls) == 2 * count
