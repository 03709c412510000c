"""torch's own transformer keeps its inference fast path, until the user asks for the dispatcher."""

import copy
import pickle
from contextlib import ExitStack

import pytest
import torch

from attention_dispatch import (
    FallbackWarning,
    UnsupportedCall,
    apply_provider,
    attention_provider,
    audit,
    install,
    record,
    set_default_provider,
    tune,
    uninstall,
)
from attention_dispatch.scope.state import state
from tests.probes import providers, run_python, use_planted_times
from tests.reference import relative_error

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("probes"),
    pytest.mark.filterwarnings("ignore:.*nested tensors"),
]
X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))
PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])


@pytest.fixture(autouse=True)
def in_inference(monkeypatch):
    monkeypatch.setattr(state, "has_layer_choices", False, raising=False)
    with torch.no_grad():
        yield
    uninstall()


def encoder(*factors):
    """`factors` stand in for the probes that multiply each layer's attention."""
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2)
    for layer, factor in zip(model.layers, factors, strict=False):
        layer.self_attn.out_proj.weight *= factor
    return model.eval()


def padded(model):
    return model(X, src_key_padding_mask=PADDING)


def nested(model):
    return model(torch.nested.nested_tensor([X[0], X[1, :3]])).to_padded_tensor(0)


def attention_alone(model):
    return model.layers[0].self_attn(X, X, X, key_padding_mask=PADDING, need_weights=False)[0]


def assert_same_tokens(found, expected):
    assert relative_error(found[~PADDING], expected[~PADDING]) < 1e-5


@pytest.mark.parametrize("run", [padded, nested, attention_alone])
def test_the_default_provider_changes_no_bit_even_while_recording(run):
    model = encoder()
    expected = run(model)
    install()
    apply_provider(encoder().layers[0], "times_2")  # Another model's choice.
    assert torch.equal(run(model), expected)
    with record() as calls, attention_provider("auto"):
        assert torch.equal(run(model), expected)
    assert not calls


PLACES = {
    "model": (lambda model: model, (2, 2)),
    "layer": (lambda model: model.layers[1], (1, 2)),
    "attention": (lambda model: model.layers[0].self_attn, (2, 1)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("form", ["eager", "forward", "copied", "unpickled", "compiled"])
def test_a_provider_on_any_part_reaches_it(place, form):
    part, factors = PLACES[place]
    model, before, expected = encoder(), padded(encoder()), padded(encoder(*factors))
    install()
    run = (lambda *args, **kwargs: model.forward(*args, **kwargs)) if form == "forward" else model
    if form == "compiled":
        torch._dynamo.reset()
        run = torch.compile(lambda *args, **kwargs: model(*args, **kwargs), backend="eager", fullgraph=True)
        assert_same_tokens(padded(run), before)
    handle = apply_provider(part(model), "times_2")
    if form in ("copied", "unpickled"):
        state.has_layer_choices = False  # As in another process.
        run = copy.deepcopy(model) if form == "copied" else pickle.loads(pickle.dumps(model))
    assert_same_tokens(padded(run), expected)
    handle.remove()
    assert torch.equal(padded(model), before)


@pytest.mark.parametrize("way", ["block", "default"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_named_provider_reaches_it(way, compiled):
    model, expected = encoder(), padded(encoder(3, 3))
    install()
    torch._dynamo.reset()
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    padded(run)
    with ExitStack() as stack:
        if way == "block":
            stack.enter_context(attention_provider("times_3"))
        else:
            set_default_provider("times_3")
        assert_same_tokens(padded(run), expected)


@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True, "add_zero_attn": True}])
@pytest.mark.parametrize("need_weights", [False, True])
def test_masked_attention_compiles_whole_off_the_fast_path(options, need_weights):
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True, **options)
    masks = {"key_padding_mask": PADDING, "attn_mask": torch.ones(4, 5, 5, dtype=torch.bool).triu(1)}
    expected, _ = layer(X, X, X, need_weights=need_weights, **masks)
    install()
    torch._dynamo.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=need_weights)
    assert relative_error(compiled(X, X, X, need_weights=need_weights, **masks)[0], expected) < 1e-5


@pytest.mark.parametrize(("variable", "expected"), [("native_math", "['native_math']"), ("", "[]")])
def test_the_variable_reaches_it(variable, expected):
    code = """
        import torch, attention_dispatch as ad
        ad.install()
        with torch.no_grad(), ad.record() as calls:
            torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()(torch.ones(1, 3, 8))
        print([call.provider for call in calls])
    """
    assert run_python(code, ATTN_PROVIDER=variable).strip() == expected


def test_audit_reaches_it_and_gives_the_fast_path_back(installed):
    model = encoder()
    with audit(model, "times_2") as report:
        padded(model)
    assert report.errors == pytest.approx({"layers.0.self_attn": 1, "layers.1.self_attn": 1}, rel=1e-3)
    assert not padded(model)[PADDING].any()


def test_tune_reaches_it_and_its_choice_is_followed(installed, tmp_path, monkeypatch):
    use_planted_times(monkeypatch.setattr, {"native_math": 0.1})
    model = encoder()
    with tune(tmp_path / "tuning.json", providers="native_math"):
        padded(model)
    with record() as calls:
        padded(model)
    assert providers(calls) == ["native_math"] * 2


def test_an_interceptor_such_as_context_parallelism_reaches_it(installed):
    expected = padded(encoder(0, 0))
    state.interceptor = lambda arguments, choice: torch.zeros_like(arguments.query)
    try:
        assert_same_tokens(padded(encoder()), expected)
    finally:
        state.interceptor = None


def test_nested_input_falls_back_from_a_named_provider():
    model = encoder()
    expected = nested(model)
    install()
    with attention_provider("times_2"), pytest.warns(FallbackWarning, match="nested tensors"):
        assert torch.equal(nested(model), expected)
    with attention_provider("times_2", fallback="error"), pytest.raises(UnsupportedCall):
        nested(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.torchscript
def test_it_can_be_scripted():
    expected = padded(encoder())
    install()
    assert torch.equal(padded(torch.jit.script(encoder())), expected)


def test_torchs_setting_stays_the_users(installed):
    with attention_provider("times_2"):
        assert torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with record() as calls:
            padded(encoder())
        uninstall()
        assert providers(calls) == ["native"] * 2 and not torch.backends.mha.get_fastpath_enabled()
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
