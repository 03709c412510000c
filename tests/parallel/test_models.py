"""Whole models under the plans that we ship: outputs and all gradients equal one process's."""

import copy

import pytest
import torch

from attention_dispatch import AttentionError, InvalidArguments, UnsupportedCall, install, parallel, uninstall
from tests.parallel.models import causal_lm, check_model, flux, wan
from tests.parallel.worlds import SETUPS, mesh, on_ranks

pytestmark = pytest.mark.slow


pytest.importorskip("diffusers")
pytest.importorskip("transformers")


@pytest.mark.parametrize("size, strategy", SETUPS)
@on_ranks
def test_wan_flux_and_llama(size, strategy):
    for make, layout in [(wan, "contiguous"), (flux, "contiguous"), (causal_lm, "zigzag")]:
        calls = check_model(*make(), strategy, layout)
        assert calls and all(call.query_shape[1] < 6 or call.query_shape[2] < 60 for call in calls), calls


@on_ranks(size=2)
def test_wan_with_an_image_and_with_a_timestep_for_each_token():
    check_model(*wan(image=True), "ring")
    check_model(*wan(timestep_per_token=True), "ulysses", "zigzag")


@on_ranks(size=3)
def test_flux_with_a_mask_a_controlnet_and_fewer_text_tokens_than_ranks():
    check_model(*flux(masked=True, controlnet=True), "ring", "zigzag")
    check_model(*flux(text=2, masked=True), "ulysses")


@pytest.mark.parametrize("implementation", ["sdpa", "attention_dispatch"])
@pytest.mark.parametrize(
    "kind, given, settings",
    [
        ("llama", "padded", {}),
        ("llama", "packed", {}),
        ("mistral", "plain", {"sliding_window": 60}),  # Longer than a slice, shorter than the whole.
        ("gpt2", "padded", {}),
    ],
)
@on_ranks(size=2)
def test_a_causal_lm_keeps_its_masks(kind, given, settings, implementation):
    for strategy, layout, gather_logits in [("ring", "zigzag", False), ("ulysses", "contiguous", True)]:
        model, inputs = causal_lm(kind, given, implementation, **settings)
        twin = copy.deepcopy(model)
        twin.set_attn_implementation("sdpa")
        check_model(model, inputs, strategy, layout, twin, gather_logits=gather_logits)


@pytest.mark.parametrize(
    "kind, settings",
    [
        ("gemma2", {"attn_logit_softcapping": 2.0}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
@on_ranks(size=2)
def test_soft_caps_and_sinks(kind, settings):
    model, inputs = causal_lm(kind, "plain", "attention_dispatch", sliding_window=20, **settings)
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("eager")
    check_model(model, inputs, "ring", "zigzag", twin, gather_logits=False)


@on_ranks(size=2)
def test_what_a_causal_lm_can_not_do_on_slices_is_refused():
    model, inputs = causal_lm()
    tokens = inputs["input_ids"]
    name, cache = next(item for item in model(tokens).items() if item[0] != "logits")
    parallel.apply_context_parallel(model, mesh())
    assert list(model(tokens)) == ["logits"]
    for call, message in [
        (lambda: model(tokens, **{name: cache}), "can't decode from a cache"),
        (lambda: model.generate(tokens, max_new_tokens=2, pad_token_id=0), "can't decode from a cache"),
        (lambda: model(tokens, output_hidden_states=True), "output_hidden_states would cover only"),
        (lambda: model(tokens[:, :3]), "pass at least 4"),
    ]:
        with pytest.raises(UnsupportedCall, match=message):
            call()
    uninstall()
    with pytest.raises(AttentionError, match=r"call attention_dispatch.install\(\) first"):
        model(tokens)
    install()
    model.set_attn_implementation("eager")
    with pytest.raises(UnsupportedCall, match="never reaches the dispatcher"):
        model(tokens)


@on_ranks(size=2)
def test_a_model_with_no_known_plan_is_refused():
    with pytest.raises(InvalidArguments, match="no plan is known for Linear"):
        parallel.apply_context_parallel(torch.nn.Linear(2, 2), mesh())
    model, _ = causal_lm()
    model.config.layer_types = ["linear_attention", "full_attention"]
    with pytest.raises(InvalidArguments, match="not a plain stack"):
        parallel.apply_context_parallel(model, mesh())
