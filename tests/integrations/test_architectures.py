"""Tiny transformers models of every kind, with "attention_dispatch" against "eager"."""

import inspect
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)

from attention_dispatch import attention_dispatch, record
from attention_dispatch.integrations import transformers_attention
from attention_dispatch.scope import recording
from tests.integrations import architectures
from tests.integrations.comparing import TOLERANCE, assert_close, error, with_gradients

pytestmark = pytest.mark.slow


LENGTH, CACHED, KEPT, NEW = 14, 8, 6, 3
PADDINGS = {"none": slice(0), "left": slice(4), "right": slice(-4, None)}


def text(model, real):
    ids = torch.randint(3, 80, real.shape) * real
    return dict(input_ids=ids) if real.all() else dict(input_ids=ids, attention_mask=real.long())


def image(model, real):
    return dict(pixel_values=torch.randn(2, 3, 16, 16))


def video(model, real):
    return dict(pixel_values=torch.randn(2, model.config.num_frames, 3, 16, 16))


def patches(model, real):
    shapes = torch.stack([torch.full((2,), 2), real.sum(1) // 2], 1)
    return dict(pixel_values=torch.randn(2, LENGTH, 48), pixel_attention_mask=real, spatial_shapes=shapes)


def waveform(model, real):
    mask = None if real.all() else real.long().repeat_interleave(400, 1)
    return dict(input_values=torch.randn(2, 400 * LENGTH), attention_mask=mask)


def frames(model, real):
    mask = None if real.all() else real.long().repeat_interleave(8, 1)
    return dict(input_features=torch.randn(2, 8 * LENGTH, 8), attention_mask=mask)


def spectrogram(model, real):
    return dict(input_features=torch.randn(2, 8, 2 * LENGTH))


def text_and_image(model, real):
    return text(model, real) | image(model, real)


def image_in_text(model, real):
    """Each image becomes 4 tokens, which stand after the left padding and before the cache's end."""
    inputs, taken = text_and_image(model, real), inspect.signature(model.forward).parameters
    inputs["input_ids"][:, 4:CACHED] = architectures.IMAGE_TOKEN
    for name in {"token_type_ids", "mm_token_type_ids"} & set(taken):
        inputs[name] = (inputs["input_ids"] == architectures.IMAGE_TOKEN).long()
    if "image_grid_thw" in taken:
        inputs |= dict(pixel_values=torch.randn(32, 96), image_grid_thw=torch.tensor([[1, 4, 4]] * 2))
    if model.config.vision_config.model_type == "pixtral":
        inputs["image_sizes"] = torch.full((2, 2), 16)
    return inputs


class Case(NamedTuple):
    kind: str
    auto_class: type
    inputs: object
    changes: dict


def cases(auto_class, inputs, kinds, **changes):
    return [Case(kind, auto_class, inputs, changes) for kind in kinds.split()]


def decoders(kinds, **changes):
    return cases(AutoModelForCausalLM, text, kinds, **changes)


def multimodal(kinds, **changes):
    return cases(AutoModelForImageTextToText, image_in_text, kinds, **changes)


_SHARED_KEYS = dict(
    num_hidden_layers=4, num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2
)
_THREE_AXES = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1]))
_WHISPER = dict(max_source_positions=LENGTH, begin_suppress_tokens=None)
_SAM = dict(window_size=2, global_attn_indexes=[1], output_channels=32, num_pos_feats=16)

CASES = [
    *decoders("llama qwen2 qwen3 gemma phi phi3 olmo2 cohere granite stablelm glm4 smollm3 diffllama"),
    *decoders("gpt2 gpt_neox gpt_bigcode opt biogpt ctrl"),
    # Windows and chunks.
    *decoders("mistral gemma3_text cohere2 olmo3 exaone4 modernbert-decoder llama4_text"),
    # Soft-capping, sinks, a position bias, and a mask that the model edits.
    *decoders("gemma2 vaultgemma", attn_logit_softcapping=1.0),
    *decoders("gpt_oss granite_swa mimo_v2_flash inkling_text doge"),
    # Later layers take earlier layers' keys, and only the queries that `logits_to_keep` needs.
    *decoders("gemma4_text gemma4_unified_text", **_SHARED_KEYS),
    # Experts, and latent attention.
    *decoders("mixtral qwen3_moe olmoe jetmoe glm4_moe deepseek_v3 minicpm3"),
    # Hybrids with linear attention, convolutions or state spaces.
    *decoders("qwen3_next minimax falcon_h1"),
    *decoders("lfm2", layer_types=["conv", "full_attention"]),
    *decoders("jamba", attn_layer_period=2, attn_layer_offset=1),
    *decoders("bamba", attn_layer_indices=[1]),
    *cases(AutoModel, text, "bert roberta distilbert albert electra eurobert nomic_bert"),
    *cases(AutoModel, text, "modernbert", local_attention=4),
    *cases(AutoModelForSeq2SeqLM, text, "bart mbart marian m2m_100 t5gemma"),
    *cases(AutoModelForSeq2SeqLM, text, "t5 umt5", decoder_start_token_id=1),
    *cases(AutoModelForSeq2SeqLM, text, "pegasus_x", block_size=4, num_global_tokens=2),
    *cases(AutoModel, image, "vit deit dinov2 dinov3_vit pixtral"),
    *cases(AutoModel, image, "beit", use_relative_position_bias=True),
    *cases(AutoModel, image, "swin", depths=[2], num_heads=[2], window_size=2),
    *cases(AutoModel, image, "sam_vision_model sam_hq_vision_model", **_SAM),
    *cases(AutoModel, patches, "siglip2_vision_model"),
    *cases(AutoModel, video, "videomae vivit", num_frames=4),
    *cases(AutoModel, waveform, "wav2vec2 hubert", conv_dim=[8] * 7),
    *cases(AutoModel, frames, "parakeet_encoder lasr_encoder"),
    *cases(AutoModelForSpeechSeq2Seq, waveform, "moonshine", encoder_num_key_value_heads=4),
    *cases(AutoModelForSpeechSeq2Seq, spectrogram, "whisper", **_WHISPER),
    *cases(AutoModel, text_and_image, "clip siglip"),
    *multimodal("llava paligemma", vision_config=dict(patch_size=8)),
    *multimodal("gemma3", mm_tokens_per_image=4),
    *multimodal("mistral3 lighton_ocr"),
    *multimodal("qwen2_vl qwen2_5_vl qwen3_vl", text_config=_THREE_AXES),
]  # fmt: skip
DECODING = [case for case in CASES if case.auto_class is not AutoModel]


def over(some):
    return pytest.mark.parametrize("pair", some, ids=[case.kind for case in some], indirect=True)


class Pair(NamedTuple):
    case: Case
    eager: torch.nn.Module
    ours: torch.nn.Module

    def inputs(self, padding):
        """The model's inputs, and which of its output's tokens are real."""
        torch.manual_seed(1)
        real = torch.ones(2, LENGTH, dtype=torch.bool)
        real[1, PADDINGS[padding]] = False
        inputs = self.case.inputs(self.eager, real)
        if self.eager.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.randint(3, 80, real.shape)
            real = torch.ones_like(real)
        return inputs, real

    def check(self, run):
        expected = run(self.eager)
        with record() as calls:
            assert_close(run(self.ours), expected)
        assert calls


@pytest.fixture
def pair(request, installed):
    case = request.param
    if case.kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {case.kind}")
    if case.kind == "parakeet_encoder" and transformers.__version__.startswith("5.17."):
        pytest.skip("in transformers 5.17, its eager attention gives NaN on a padded batch")
    names = ("eager", "attention_dispatch")
    return Pair(case, *(architectures.build(case.auto_class, case.kind, n, **case.changes) for n in names))


def output(model, inputs, real):
    """At real tokens only: a padded one may see no key, and then eager attention gives the values' mean."""
    result = model(**inputs)
    if "text_model_output" in result:
        texts, images = result.text_model_output[0], result.vision_model_output[0]
        return torch.cat([texts[real].flatten(), images.flatten()])
    return result[0][real] if result[0].shape[:2] == real.shape else result[0]


@over(CASES)
def test_outputs_and_gradients(pair):
    for padding in PADDINGS:
        inputs, real = pair.inputs(padding)
        pair.check(lambda model: with_gradients(model, output(model, inputs, real)))  # noqa: B023


@over(CASES)
@torch.no_grad()
def test_a_wrong_mask_would_show(pair, monkeypatch):
    def wrong(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *rest, **options):
        was_open = attn_mask is None and not is_causal
        return attention_dispatch(query, key, value, None, dropout_p, was_open, *rest, **options)

    inputs, real = pair.inputs("none")
    expected = output(pair.eager, inputs, real)
    with monkeypatch.context() as patch:
        patch.setattr(transformers_attention, "attention_dispatch", wrong)
        patch.setattr(F, "scaled_dot_product_attention", wrong)
        assert error(output(pair.ours, inputs, real), expected) > 100 * TOLERANCE


@over([case for case in DECODING if case.auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText)])
@torch.no_grad()
def test_only_the_last_logits(pair):
    for padding in PADDINGS:
        inputs, real = pair.inputs(padding)
        inputs["logits_to_keep"] = KEPT
        pair.check(lambda model: [model(**inputs).logits[real[:, -KEPT:]]])  # noqa: B023


@over(DECODING)
@torch.no_grad()
def test_several_tokens_on_top_of_a_cache(pair):
    def run(model):
        name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        if model.config.is_encoder_decoder:
            first, rest = {**inputs, name: inputs[name][:, :CACHED]}, dict(inputs)
        else:
            first = {key: x[:, :CACHED] if x.shape == real.shape else x for key, x in inputs.items()}
            rest = dict(attention_mask=inputs.get("attention_mask"))
            rest["position_ids"] = torch.arange(CACHED, LENGTH).expand(2, -1)
        cache = {
            key: x for key, x in model(**first, use_cache=True).items() if isinstance(x, transformers.Cache)
        }
        assert cache
        rest[name] = inputs[name][:, CACHED:]
        return [model(**rest, **cache).logits[real[:, CACHED:]]]

    for padding in PADDINGS:
        inputs, real = pair.inputs(padding)
        pair.check(run)


@over(DECODING)
@torch.no_grad()
def test_generate(pair):
    def run(model):
        lengths = dict(min_new_tokens=NEW, max_new_tokens=NEW)
        result = model.generate(**inputs, **lengths, output_logits=True, return_dict_in_generate=True)
        return [torch.stack(result.logits)]

    for padding in ("none", "left"):
        inputs, _ = pair.inputs(padding)
        inputs.pop("decoder_input_ids", None)
        pair.check(run)


@over([case for case in DECODING if case.inputs is text and case.kind != "doge"])
@torch.no_grad()
def test_an_unpadded_call_builds_no_dense_mask(pair):
    inputs, seen = pair.inputs("none")[0], []
    with recording.observing(lambda _, arguments: seen.append(arguments.attn_mask)):
        pair.ours(**inputs, logits_to_keep=KEPT)
    assert seen
    for mask in seen:
        held = [] if mask is None else [mask] if torch.is_tensor(mask) else mask.tensors()
        assert not any(tensor.dtype == torch.bool for tensor in held)
