"""Tiny random decoders against transformers' eager attention."""

import functools

import pytest
import torch
import transformers

from attention_dispatch import apply_provider, attention_provider, record
from attention_dispatch.errors import InvalidArguments, UnsupportedCall
from attention_dispatch.integrations.transformers_attention import attend
from attention_dispatch.masks import Mask
from attention_dispatch.scope import recording
from tests.integrations import architectures, tiny
from tests.integrations.comparing import EXACT, assert_close, assert_served, dispatching, with_gradients

pytestmark = pytest.mark.slow


OURS = "attention_dispatch"
# SDPA has no soft-capping or sinks, so neither has `native`, and transformers' "sdpa" route can't be right.
CASES = [
    *[(kind, route, name) for kind in ("llama", "mistral") for route in ("sdpa", OURS) for name in EXACT],
    *[(kind, OURS, name) for kind in ("gemma2", "gpt_oss") for name in ("auto", "native_math", "flex")],
    ("llama4_text", OURS, "auto"),  # Attends in chunks.
]

decoder = functools.cache(tiny.decoder)


def run(model, form):
    inputs, real = tiny.tokens(form)
    return with_gradients(model, model(**inputs).logits[real])


def generate(model, form="left", **settings):
    result = model.generate(
        **tiny.tokens(form)[0], max_new_tokens=5, output_logits=True, return_dict_in_generate=True, **settings
    )
    return result.sequences, torch.stack(result.logits)


@pytest.mark.parametrize("form", ["plain", "left", "right", "packed"])
@pytest.mark.parametrize(("kind", "route", "provider"), CASES)
def test_outputs_and_gradients_equal_eager_attention(kind, route, provider, form):
    model = decoder(kind)
    expected = run(model, form)
    with dispatching(provider, model, route) as calls:
        assert_close(run(model, form), expected)
    assert_served(calls, provider, tiny.LAYERS)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("provider", ["native", "native_flash"])
def test_a_provider_without_softcap_or_sinks_falls_back_and_drops_neither(kind, provider):
    model = decoder(kind)
    expected = run(model, "left")
    with dispatching(provider, model, OURS, fallback="quiet") as calls:
        assert_close(run(model, "left"), expected)
    assert [call.provider == provider or bool(call.fallback) for call in calls] == [True] * tiny.LAYERS


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("kind", "route", "provider"), CASES)
def test_generate_gives_the_same_tokens(kind, route, provider, cache):
    if (kind, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("transformers 5.17 itself fails on chunked attention with a static cache")
    model = decoder(kind)
    for form in ("plain", "left"):
        tokens, logits = generate(model, form, cache_implementation=cache)
        with dispatching(provider, model, route) as calls:
            our_tokens, our_logits = generate(model, form, cache_implementation=cache)
        assert torch.equal(our_tokens, tokens)
        assert_close([our_logits], [logits])
        assert_served(calls, provider, 5 * tiny.LAYERS)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_several_new_tokens_follow_a_cache(kind, cache):
    model = decoder(kind)
    expected = generate(model)[1]
    with dispatching("auto", model, OURS) as calls:
        assert_close([generate(model, cache_implementation=cache, prefill_chunk_size=6)[1]], [expected])
    assert [call.query_shape[2] for call in calls[:: tiny.LAYERS]] == [6, 6, 2, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *[
            (kind, form)
            for kind in ("llama", "mistral", "gemma2", "llama4_text")
            for form in ("left", "packed")
        ],
        ("gpt_oss", "left"),  # It builds no mask from position_ids, under any implementation.
    ],
)
def test_masks_arrive_as_structure_and_key_heads_are_not_repeated(kind, form):
    model, seen = decoder(kind), []
    with dispatching("auto", model, OURS), recording.observing(lambda _, arguments: seen.append(arguments)):
        model(**tiny.tokens(form)[0])
    assert len(seen) == tiny.LAYERS
    for arguments in seen:
        assert isinstance(arguments.attn_mask, Mask)
        assert all(tensor.numel() <= 2 * tiny.LENGTH for tensor in arguments.attn_mask.tensors())
        assert arguments.key.shape[1] == 2
        assert (arguments.softcap, arguments.sinks is not None) == (
            {"gemma2": 1.0}.get(kind),
            kind == "gpt_oss",
        )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_the_models_mask_decides_causality_and_arrives_as_a_flag(causal, declared):
    model, seen = tiny.decoder("llama"), []
    model.config.is_causal = causal
    for layer in model.model.layers:
        layer.self_attn.is_causal = declared
        layer.self_attn.register_forward_pre_hook(_without_is_causal, with_kwargs=True)
    expected = run(model, "plain")
    with dispatching("auto", model, OURS), recording.observing(lambda _, arguments: seen.append(arguments)):
        assert_close(run(model, "plain"), expected)
    assert [(arguments.attn_mask, arguments.is_causal) for arguments in seen] == [
        (None, causal)
    ] * tiny.LAYERS


def _without_is_causal(module, args, kwargs):
    return args, {name: value for name, value in kwargs.items() if name != "is_causal"}


@pytest.mark.parametrize(
    ("attribute", "argument", "causal"),
    [(None, None, False), (True, None, True), (True, False, False), (False, True, True)],
)
def test_where_the_model_builds_no_mask_a_layer_is_causal_only_if_it_says_so(attribute, argument, causal):
    layer, x = torch.nn.Identity(), torch.randn(1, 2, 5, 8, dtype=torch.float64)
    if attribute is not None:
        layer.is_causal = attribute
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=causal)
    assert_close([attend(layer, x, x, x, None, is_causal=argument)[0]], [expected.transpose(1, 2)])


def test_a_model_that_slices_its_mask_compiles_for_any_length(installed):
    layers = dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)
    eager, ours = (
        architectures.build(
            transformers.AutoModelForCausalLM, "gemma4_text", n, num_kv_shared_layers=2, **layers
        )
        for n in ("eager", OURS)
    )
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=functools.partial(_count, graphs))
    for length in (14, 19):
        inputs = dict(input_ids=torch.randint(3, 80, (2, length)), logits_to_keep=6, use_cache=False)
        assert_close([compiled(**inputs).logits], [eager(**inputs).logits])
    assert len(graphs) == 1


def test_a_model_that_edits_its_mask_gets_a_tensor():
    model = decoder("doge")
    expected = run(model, "right")
    with dispatching("auto", model, OURS) as calls:
        assert_close(run(model, "right"), expected)
    assert_served(calls, "auto", tiny.LAYERS)


def test_a_collators_offsets_separate_documents_even_with_a_cache():
    model = decoder("llama")
    inputs = {key: tiny.tokens("packed")[0][key][:1] for key in ("input_ids", "position_ids")}
    expected = model(**inputs, use_cache=False).logits
    offsets = torch.tensor([0, 8, 9, 14], dtype=torch.int32)
    with dispatching("auto", model, OURS):
        assert_close([model(**inputs, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits], [expected])


@pytest.mark.parametrize(
    ("kind", "route", "form"),
    [("mistral", "sdpa", "packed"), ("mistral", OURS, "packed"), ("gemma2", OURS, "left")],
)
def test_the_whole_model_compiles_to_one_graph(kind, route, form):
    model = decoder(kind)
    expected = run(model, form)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    with dispatching("native_math", model, route):
        assert_close(run(compiled, form), expected)
    assert len(graphs) == 1
    assert "scaled_dot_product_attention" not in graphs[0].code  # So `native_math` is what was traced.


def test_compiled_layers_take_each_steps_new_mask_without_recompiling():
    model = tiny.decoder("mistral")
    expected = [run(model, form) for form in ("left", "right")]
    graphs = []
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=functools.partial(_count, graphs))
    model.config.use_cache = False
    with dispatching("auto", model, OURS):
        assert_close(run(model, "left"), expected[0])
        first = len(graphs)
        assert_close(run(model, "right"), expected[1])
    assert len(graphs) == first > 0


def _count(graphs, graph, _):
    graphs.append(graph)
    return graph


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("route", ["sdpa", OURS])
def test_gradient_checkpointing_recomputes_on_each_layers_provider(installed, route, reentrant):
    eager = tiny.decoder("mistral")
    eager(**tiny.tokens("packed")[0]).logits.square().sum().backward()
    expected = [parameter.grad for parameter in eager.parameters()]
    model = tiny.decoder("mistral", route).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    apply_provider(model.model.layers[1], "native_flash")
    with record() as calls:
        with attention_provider("native_math"):
            loss = model(**tiny.tokens("packed")[0]).logits.square().sum()
        loss.backward()
    assert [call.provider for call in calls] == ["native_math", "native_flash", "native_flash", "native_math"]
    assert_close([parameter.grad for parameter in model.parameters()], expected)


def test_a_model_with_its_own_attention_is_refused_at_load(installed):
    config = transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1)
    with pytest.raises(InvalidArguments, match="BloomModel computes attention itself.*'eager'"):
        transformers.AutoModel.from_config(config, attn_implementation=OURS)


def test_a_part_without_attention_is_left_out_by_a_dict(installed):
    backbone = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], out_features=["stage1"])
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1)
    with pytest.raises(InvalidArguments, match="ResNetBackbone computes attention itself or has none"):
        transformers.AutoModel.from_config(config, attn_implementation=OURS)
    names = {"": OURS, "backbone_config": "eager"}
    with record() as calls:
        transformers.AutoModel.from_config(config, attn_implementation=names)(torch.randn(1, 3, 16, 16))
    assert len(calls) == 3


OWN_ATTENTION_CLASSES = {"eager": torch.nn.Identity, "sdpa": torch.nn.Identity}


class PicksFromATable(transformers.PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.attention = OWN_ATTENTION_CLASSES[config._attn_implementation](config)


def test_custom_code_that_picks_its_attention_from_a_table_is_refused_at_load():
    with dispatching("auto"), pytest.raises(InvalidArguments, match="from OWN_ATTENTION_CLASSES.*'sdpa'"):
        PicksFromATable(transformers.PreTrainedConfig(attn_implementation=OURS))
    assert OURS not in OWN_ATTENTION_CLASSES


def test_a_sparse_models_key_selection_is_not_dropped():
    x = torch.randn(1, 1, 4, 8)
    with pytest.raises(UnsupportedCall, match="indices"):
        attend(torch.nn.Identity(), x, x, x, None, indices=torch.zeros(1, 4, 2, dtype=torch.long))
