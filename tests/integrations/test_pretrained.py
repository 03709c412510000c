"""Real weights from the Hugging Face Hub: the dispatcher must change nothing but rounding."""

from types import SimpleNamespace

import pytest
import skimage.data
import torch
import transformers

from tests.integrations.comparing import EXACT, assert_close, assert_served, dispatching, with_gradients

pytestmark = pytest.mark.slow


# Each model's class, and its attention calls in one forward pass.
MODELS = {
    "openai-community/gpt2": ("AutoModelForCausalLM", 12),
    "google-bert/bert-base-uncased": ("AutoModel", 12),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", 18),
    "facebook/dinov2-small": ("AutoModel", 12),
}
GENERATORS = ["openai-community/gpt2", "google-t5/t5-small"]
TEXTS = ["translate English to German: The house is wonderful.", "summarize: Paris is a city"]
NEW_TOKENS = 4
ROUTES = ["sdpa", "attention_dispatch"]


def make_inputs(name):
    """For text, one batch holds both texts padded on the left, and the shorter padded on the right."""
    if "dinov2" in name:
        photo = torch.from_numpy(skimage.data.astronaut()[::7, ::7][:70, :70]).permute(2, 0, 1)
        return {"pixel_values": (photo[None] / 255 - 0.45) / 0.225}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    left, right = (
        tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt") for side in ("left", "right")
    )
    inputs = {key: torch.cat([left[key], right[key][1:]]) for key in ("input_ids", "attention_mask")}
    assert inputs["attention_mask"][:, [0, -1]].tolist() == [[1, 1], [0, 1], [1, 0]]
    return inputs


def forward(model, inputs):
    if model.config.is_encoder_decoder:
        inputs = dict(
            inputs, decoder_input_ids=inputs["input_ids"], decoder_attention_mask=inputs["attention_mask"]
        )
    hidden = model.base_model(**inputs)[0]
    return hidden[inputs["attention_mask"].bool()] if "attention_mask" in inputs else hidden


def generate(model, inputs):
    left_padded = {key: value[:2] for key, value in inputs.items()}
    lengths = dict(min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
    return model.generate(**left_padded, **lengths, do_sample=False, pad_token_id=0)


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    name = request.param
    kind, calls = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name).eval()
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad = "att" in parameter_name.lower()  # These depend on every layer's backward.
    inputs = make_inputs(name)
    expected = with_gradients(model, forward(model, inputs))
    tokens = generate(model, inputs) if name in GENERATORS else None
    return SimpleNamespace(model=model, inputs=inputs, calls=calls, expected=expected, tokens=tokens)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("provider", EXACT)
def test_outputs_gradients_and_generated_tokens_equal_the_unpatched_models(case, provider, route):
    model = case.model
    # torch's flash kernel has no gradient for T5's position bias. It must say so, and serve the other calls.
    declines_some = provider == "native_flash" and model.config.model_type == "t5"
    with dispatching(provider, model, route, fallback="quiet" if declines_some else "error") as calls:
        assert_close(with_gradients(model, forward(model, case.inputs)), case.expected)
    declined = [call for call in calls if call.fallback]
    assert all("a gradient for the mask" in call.fallback for call in declined)
    assert len(declined) == 12 * declines_some
    assert_served([call for call in calls if not call.fallback], provider, case.calls - len(declined))

    if case.tokens is not None:
        with dispatching(provider, model, route) as calls:
            assert torch.equal(generate(model, case.inputs), case.tokens)
        assert_served(calls, provider, case.calls + 12 * (NEW_TOKENS - 1))
