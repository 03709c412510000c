"""What is particular to one library."""

import random
import sys

import pytest
import torch

from attention_dispatch import (
    InvalidArguments,
    ProviderUnavailable,
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    available_providers,
    explain,
    masks,
)
from attention_dispatch.backends import hub
from attention_dispatch.backends.lowering import library, packing
from attention_dispatch.conformance import verify
from tests.backends.checks import EPS, check, inputs, reason
from tests.backends.stand_ins import LIBRARIES, PAIRS, core, streams
from tests.reference import attention, relative_error


@pytest.mark.parametrize(("provider", "name"), PAIRS)
def test_declines_the_cpu(stand_in, provider, name):
    stand_in(name, capability=(0, 0))
    assert "query is on cpu; use an NVIDIA GPU" in reason(provider, inputs(), is_causal=True)


@pytest.mark.parametrize(
    ("provider", "name", "capability", "grad", "arguments", "words"),
    [
        ("flash", "flash_2", (9, 0), False, {"dropout_p": 0.1, "softcap": 5.0}, "softcap"),
        ("flash", "flash_2", (9, 0), False, {"attn_mask": torch.eye(24).bool()}, "a mask of this form"),
        ("flash", "flash_2", (7, 5), False, {}, "Ampere or newer"),
        ("flash_3", "flash_3", (9, 0), False, {"dropout_p": 0.1}, "dropout"),
        ("flash_3", "flash_3", (10, 0), False, {}, "to Hopper"),
        ("flash_3", "fa3_fwd", (9, 0), True, {}, "gradients"),
        ("flash_3", "fa3_fwd", (9, 0), False, {"attn_mask": masks.sliding_window(3)}, "sliding window"),
        ("flash_3", "flash_3_old", (9, 0), False, {"return_lse": True}, "return_lse"),
        ("flash_4", "flash_4", (8, 0), True, {}, "gradients"),
        ("flash_4", "flash_4", (9, 0), False, {"score_mod": lambda score, *_: score}, "score_mod"),
        ("xformers", "xformers", (9, 0), False, {"attn_mask": torch.zeros(24, 24)}, "would be rounded"),
        ("transformer_engine", "transformer_engine", (9, 0), False, {"dropout_p": 0.1}, "dropout"),
        ("sage", "sage_2", (9, 0), True, {}, "gradients"),
        ("sage", "sage_2", (10, 0), False, {}, "compute capability 8.0"),
        ("sage_hub", "kernels", (8, 6), False, {}, "compute capability 8.0, 8.9"),
        ("sage_qk_int8_pv_fp8_cuda_sm90", "sage_2", (8, 9), False, {}, "compute capability 9.0"),
        ("fla", "fla", (9, 0), False, {}, "not causal"),
    ],
)
def test_declines_with_a_reason(stand_in, provider, name, capability, grad, arguments, words):
    stand_in(name, capability)
    assert words in reason(provider, inputs(grad=grad), **arguments)
    assert not core.calls


@pytest.mark.parametrize(("capability", "declines"), [((8, 0), False), ((9, 0), True), ((10, 0), True)])
def test_fla_declines_the_wide_heads_that_it_cannot_launch(stand_in, capability, declines):
    stand_in("fla", capability)
    assert reason("fla", inputs(dim=128), is_causal=True) is None
    assert ("over 128" in str(reason("fla", inputs(dim=144), is_causal=True))) == declines


@pytest.mark.parametrize(
    ("provider", "name", "words"),
    [
        ("flash", "flash_4", "pip install flash-attn"),  # The two share the package `flash_attn`.
        ("flash_4", "flash_2", "flash-attn-4"),
        ("sage_qk_int8_pv_fp16_cuda", "sage_1", "it came in version 2"),
    ],
)
def test_another_version_is_not_taken_for_the_library(stand_in, provider, name, words):
    stand_in(name)
    with pytest.raises(ProviderUnavailable, match=words):
        attention_dispatch(*inputs(), provider=provider)


def test_a_build_of_sage_without_a_kernel(stand_in):
    stand_in("sage_2")
    sys.modules["sageattention.core"].SM90_ENABLED = False
    usable = available_providers()
    assert "sage_qk_int8_pv_fp8_cuda" in usable and "sage_qk_int8_pv_fp8_cuda_sm90" not in usable


def test_the_stand_in_for_sage_1_has_its_traps():
    sageattn = LIBRARIES["sage_1"]["sageattention"]["sageattn"]
    q, k, v = inputs(64, dim=64)
    before = k.clone()
    out = sageattn(q, k, v, scale=9.0, attn_mask=torch.eye(64).bool())
    assert not torch.equal(k, before)
    assert relative_error(out, attention(q, before, v)[0]) < 0.01


@pytest.mark.parametrize(
    ("provider", "name"),
    [("sage", "sage_1"), ("sage_varlen", "sage_2"), ("sage_qk_int8_pv_fp16_cuda", "sage_2")],
)
def test_sage_takes_values_past_the_range_of_float16(stand_in, provider, name):
    stand_in(name)
    q, k, v = inputs(64)
    check(provider, (q, k, v))
    assert len(core.calls) == 1
    check(provider, (q, k, v * 1e6))


def test_options_reach_a_sage_kernel(stand_in):
    stand_in("sage_2")
    module, seen = sys.modules["sageattention"], {}
    kernel = module.sageattn_qk_int8_pv_fp8_cuda
    module.sageattn_qk_int8_pv_fp8_cuda = lambda *qkv, **named: seen.update(named) or kernel(*qkv, **named)
    options = {"pv_accum_dtype": "fp32", "smooth_k": False}
    check("sage_qk_int8_pv_fp8_cuda", inputs(), attention_kwargs=options)
    assert options.items() <= seen.items()


def test_nothing_is_downloaded_until_a_hub_provider_is_named(stand_in):
    stand_in("kernels")
    assert "flash_hub" in available_providers()
    attention_dispatch(*inputs())
    verify(cases="decode", device="cpu")
    assert not core.calls
    for _ in range(2):
        check("flash_hub", inputs())
    assert core.calls == ["get_kernel", "flash_attn_func", "flash_attn_func"]


def test_a_kernel_from_a_local_folder(stand_in, tmp_path):
    stand_in("kernels")
    (tmp_path / "flash-attn3" / "build").mkdir(parents=True)
    with attention_provider("flash_3_hub", kernel_path=tmp_path / "flash-attn3"):
        out = attention_dispatch(*inputs())
    assert core.calls == ["get_local_kernel", "flash_attn_func"]
    assert relative_error(out, attention(*inputs())[0]) < 0.01
    with pytest.raises(InvalidArguments, match="is not a folder"):
        attention_dispatch(*inputs(), attention_kwargs={"kernel_path": "no-such"}, provider="flash_3_hub")


def test_a_chain_moves_past_a_kernel_that_cannot_be_loaded(stand_in):
    stand_in("kernels")
    plan = explain(*inputs(), attention_kwargs={"kernel_version": 2}, provider="flash_hub,flash_3_hub")
    assert plan.provider == "flash_3_hub"
    assert "can't load version 2 of kernels-community/flash-attn2" in plan.declined["flash_hub"]


def test_a_mask_edited_in_place_is_packed_again(stand_in):
    stand_in("flash_2")
    keep = torch.ones(2, 1, 1, 24, dtype=torch.bool)
    for hidden in (2, 7):
        keep.data[0, :, :, :hidden] = False
        check("flash", inputs(), keep, keep=keep)
    assert core.calls == ["flash_attn_varlen_func"] * 2


@pytest.mark.parametrize("keep", [None, torch.arange(24) % 3 > 0])
def test_a_batch_past_the_grid_limit_is_split(stand_in, monkeypatch, keep):
    stand_in("flash_2")
    monkeypatch.setattr(packing, "_last_plan", [])
    for module in (library, packing):
        monkeypatch.setattr(module, "MAX_GRID", 4)
    check("flash", inputs(batch=5), keep, keep=keep)
    assert len(core.calls) == 3


def test_transformer_engine_takes_any_layout(stand_in):
    stand_in("transformer_engine")
    draw = random.Random(0)

    def stored_at_random(x):
        """In any order of its first three dimensions, and perhaps after other rows of the same storage."""
        order, before = [*draw.sample(range(3), 3), 3], draw.choice([0, 0, 1])
        stored = x.detach().permute(order)
        stored = torch.cat([stored[:before], stored]).clone(memory_format=torch.contiguous_format)[before:]
        return stored.permute([order.index(dim) for dim in range(4)]).requires_grad_(x.requires_grad)

    for _ in range(40):
        sizes = {name: draw.choice([1, 3]) for name in ("batch", "heads")}
        qkv = inputs(draw.choice([1, 7]), draw.choice([2, 9]), grad=draw.random() < 0.5, **sizes)
        check("transformer_engine", [stored_at_random(x) for x in qkv])


def test_transformer_engine_keeps_large_scores_exact_where_it_has_no_fused_kernel(stand_in):
    stand_in("transformer_engine")
    q, k, v = inputs(dim=64)
    check("transformer_engine", [x.requires_grad_() for x in (q * 6, k, v)], softcap=50.0)


@pytest.mark.parametrize(
    ("q_len", "k_len", "reach"), [(64, 64, None), (64, 64, 5), (1, 128, None), (1, 64, None)]
)
def test_transformer_engine_trains_on_very_low_scores(stand_in, q_len, k_len, reach):
    stand_in("transformer_engine")
    q, k, v = inputs(q_len, k_len, dim=64)
    qkv = [x.requires_grad_() for x in (4 + q / 10, k / 10 - 4, v)]
    if reach is None:
        return check("transformer_engine", qkv)
    keep = (torch.arange(k_len) - torch.arange(q_len)[:, None]).abs() <= reach
    check("transformer_engine", qkv, masks.sliding_window(reach, reach), keep=keep)


def test_transformer_engine_trains_wide_heads_only_on_a_recent_cudnn(stand_in):
    keep = torch.arange(24) > 2
    stand_in("transformer_engine")
    check("transformer_engine", inputs(dim=136, grad=True), keep, keep=keep)
    stand_in("transformer_engine")
    sys.modules["transformer_engine.pytorch.utils"].get_cudnn_version = lambda: (9, 14, 0)
    check("transformer_engine", inputs(dim=136), keep, keep=keep)
    check("transformer_engine", inputs(dim=128, grad=True), keep, keep=keep)
    assert "9.19 or newer" in reason("transformer_engine", inputs(dim=136, grad=True), keep)


_SAGE_CUDA = [
    ("sage", "sage_2", (8, 0), {}),
    ("sage", "sage_2", (9, 0), {}),
    ("sage_hub", "kernels", (9, 0), {}),
    ("sage_qk_int8_pv_fp16_triton", "sage_2", (9, 0), {"quantization_backend": "cuda"}),
    *((f"sage_qk_int8_pv_{x}", "sage_2", (9, 0), {}) for x in ("fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")),
]
_SAGE_TRITON = [
    ("sage", "sage_1", (9, 0)),
    ("sage", "sage_2", (8, 6)),
    ("sage_qk_int8_pv_fp16_triton", "sage_2", (9, 0)),
]


def compiled(**arguments):
    torch.compiler.reset()
    return torch.compile(
        lambda *qkv: attention_dispatch(*qkv, **arguments), backend="aot_eager", fullgraph=True
    )


@pytest.mark.parametrize(("provider", "name", "capability", "options"), _SAGE_CUDA)
def test_sage_is_ordered_with_a_side_stream(stand_in, provider, name, capability, options):
    stand_in(name, capability)
    keep = torch.arange(24) > 2
    with streams.on_side_stream() as side:
        check(provider, inputs(), keep, keep=keep, attention_kwargs=options, return_lse=True)
    assert set(streams.now.recorded) == {side}


@pytest.mark.parametrize(("provider", "name", "capability", "options"), _SAGE_CUDA)
def test_sage_declines_a_capture_that_would_miss_its_kernels(stand_in, provider, name, capability, options):
    stand_in(name, capability)
    with streams.on_side_stream(capturing=True):
        assert "launch on the default stream" in reason(provider, inputs(), attention_kwargs=options)


@pytest.mark.parametrize(("provider", "name", "capability"), _SAGE_TRITON)
def test_sages_triton_kernels_can_be_captured(stand_in, provider, name, capability):
    stand_in(name, capability)
    q, k, v = inputs()
    with streams.on_side_stream(capturing=True):
        check(provider, (q, k, v * 1e6))


@pytest.mark.parametrize("name", ["sage_1", "sage_2"])
def test_sage_varlen_declines_a_capture(stand_in, name):
    stand_in(name)
    with streams.on_side_stream(capturing=True):
        assert "reads the lengths on the host" in reason("sage_varlen", inputs())


def test_compiled_sage_follows_the_stream_of_each_call(stand_in):
    stand_in("sage_2")
    attend = compiled()
    with attention_provider("sage", fallback="error"):
        check("sage", inputs(), attend=attend)
        with streams.on_side_stream():
            check("sage", inputs(), attend=attend)
        with streams.on_side_stream(capturing=True), pytest.raises(UnsupportedCall, match="default stream"):
            attend(*inputs())
    assert core.calls == ["sageattn"] * 2


def test_a_compiled_call_that_packs_is_refused_in_a_capture(stand_in):
    stand_in("flash_2")
    keep = torch.arange(24) > 2
    attend = compiled(attn_mask=keep)
    with attention_provider("flash", fallback="error"):
        check("flash", inputs(), keep=keep, attend=attend)
        with streams.on_side_stream(capturing=True), pytest.raises(UnsupportedCall, match="on the host"):
            attend(*inputs())


@pytest.mark.parametrize(
    ("provider", "name", "options", "level"),
    [
        ("sage", "sage_2", {}, 0.0),
        ("sage", "sage_2", {}, 1e-37),
        ("sage_hub", "kernels", {}, 0.0),
        ("sage_qk_int8_pv_fp8_cuda_sm90", "sage_2", {}, 0.0),
        ("sage_qk_int8_pv_fp8_cuda", "sage_2", {"pv_accum_dtype": "fp32", "smooth_v": True}, 3.0),
    ],
)
def test_sage_takes_a_constant_channel_of_values(stand_in, provider, name, options, level):
    stand_in(name)
    q, k, v = inputs(heads=4, kv_heads=2)
    v[1, 0, :, 3] = level
    check(provider, (q, k, v), attention_kwargs=options)
    v[0, 1, 5:, 7], keep = level, torch.arange(24) >= 5  # Constant only among the keys that are seen.
    check(provider, (q, k, v), keep, keep=keep, attention_kwargs=options)


@pytest.mark.parametrize(
    ("provider", "capability"), [("sage", (8, 0)), ("sage_qk_int8_pv_fp16_cuda", (9, 0))]
)
@pytest.mark.parametrize("length", [1, 11, 63, 64])
@pytest.mark.parametrize("causal", [False, True])
def test_sage_takes_fewer_keys_than_a_block(stand_in, provider, capability, length, causal):
    stand_in("sage_2", capability)
    check(provider, inputs(length), is_causal=causal, return_lse=True)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_sage_keeps_a_nan_in_the_values(stand_in, capability):
    stand_in("sage_2", capability)
    q, k, v = inputs()
    v[..., 3] = 0
    v[0, 0, 2, 3] = torch.nan
    out = attention_dispatch(q, k, v, provider="sage")
    assert torch.equal(out.isnan(), attention(q, k, v)[0].isnan())


@pytest.mark.parametrize(("provider", "name"), [pair for pair in PAIRS if "sage" in pair[0]])
def test_sage_keeps_a_nan_in_a_query_or_a_key(stand_in, provider, name):
    stand_in(name)
    q, k, v = inputs(heads=4, kv_heads=2)
    q[0, 0, 5, 3] = k[:, 1, 7, 2] = torch.nan
    keep = torch.arange(24) > 0
    k[:, :, 0] = torch.nan  # Hidden, so it spoils nothing.
    out = attention_dispatch(q, k, v, keep, enable_gqa=True, provider=provider)
    assert core.calls and torch.equal(out.isnan(), attention(q, k, v, keep=keep)[0].isnan())


@pytest.mark.parametrize("provider", ["xformers", "transformer_engine"])
@pytest.mark.parametrize("low", [-2e4, -1e9, -1e30, torch.finfo(torch.bfloat16).min])
def test_a_row_of_very_low_biases_hides_no_key(stand_in, provider, low):
    stand_in(provider)
    bias = torch.zeros(2, 1, 24, 24, dtype=torch.bfloat16)
    bias[0, :, 3:], bias[..., 20:] = low, -torch.inf
    check(provider, inputs(), bias, bias=bias)


def test_xformers_needs_no_extension_of_its_own(stand_in):
    stand_in("xformers_over_mslk")
    check("xformers", inputs(grad=True), is_causal=True)


def test_xformers_says_what_it_lacks(stand_in):
    stand_in("xformers_without_mslk")
    with pytest.raises(ProviderUnavailable, match="mslk could not be imported"):
        attention_dispatch(*inputs(), provider="xformers")
    stand_in("xformers")
    sys.modules["xformers._cpp_lib"]._cpp_library_load_exception = OSError("libcudart.so.12")
    with pytest.raises(ProviderUnavailable, match="built for another CUDA"):
        attention_dispatch(*inputs(), provider="xformers")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("provider", "name", "widest"),
    [("flash_3", "flash_3", 192), ("flash_3", "flash_3_no_192", 128), ("flash_3_hub", "kernels", 192)],
)
def test_flash_3_declines_a_deterministic_backward_of_wide_heads(
    stand_in, deterministic, provider, name, widest
):
    stand_in(name)
    check(provider, inputs(dim=widest, grad=True))
    check(provider, inputs(dim=widest + 8))
    q, k, v = inputs(dim=widest + 1, grad=True)
    for qkv in ((q, k, v), (q[..., :64], k[..., :64], v)):
        assert "no deterministic backward" in reason(provider, qkv)


def test_hub_pins_are_not_behind_diffusers_or_transformers():
    diffusers = pytest.importorskip("diffusers.models.attention_dispatch")
    transformers = pytest.importorskip("transformers.modeling_flash_attention_utils")
    theirs = [(one.repo_id, one.version or 0) for one in diffusers._HUB_KERNELS_REGISTRY.values()]
    theirs += getattr(transformers, "FLASH_ATTN_KERNEL_VERSIONS", {}).items()
    for adapter in (hub.FLASH, hub.FLASH_3, hub.SAGE):
        versions = [version for repository, version in theirs if repository == adapter.REPOSITORY]
        assert versions and max(versions) <= adapter.PINNED_VERSION, adapter.name


@pytest.mark.parametrize(
    ("provider", "options"),
    [
        ("flash_hub", {"kernel_revision": "v4"}),
        ("sage_hub", {"kernel_repository": "kernels-community/sage-attention", "kernel_version": 2}),
        ("flash_3_hub", {"kernel_repository": "kernels-community/vllm-flash-attn3", "kernel_revision": "v1"}),
    ],
)
def test_options_name_another_hub_kernel(stand_in, provider, options):
    stand_in("kernels")
    check(provider, inputs(), attention_kwargs=options)
    with attention_provider(provider, fallback="error", **options):
        check(provider, inputs(), attend=compiled())
    assert core.calls.count("get_kernel") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"kernel_repository": "kernels-community/vllm-flash-attn3"},
            "pass kernel_version or kernel_revision",
        ),
        ({"kernel_version": 1, "kernel_revision": "main"}, "pass only one"),
        ({"kernel_repository": "kernels-community/flash-attn3", "kernel_path": "."}, "pass only one"),
    ],
)
def test_hub_options_must_name_one_kernel(stand_in, options, words):
    stand_in("kernels")
    with pytest.raises(InvalidArguments, match=words):
        attention_dispatch(*inputs(), attention_kwargs=options, provider="flash_3_hub")


def test_a_hub_kernel_that_lacks_what_a_call_needs_is_declined(stand_in):
    stand_in("kernels")
    fork = {"kernel_repository": "kernels-community/vllm-flash-attn3", "kernel_version": 1}
    assert "has no sageattn" in reason("sage_hub", inputs(), attention_kwargs=fork)
    assert "no argument return_attn_probs" in reason(
        "flash_3_hub", inputs(), attention_kwargs=fork, return_lse=True
    )


def test_an_exported_call_runs_without_the_options_that_came_after_it(stand_in):
    stand_in("kernels")
    available_providers()
    qkv, stored = inputs(), "{'kernel_path': None, 'kernel_version': None}"
    settings = "flash_hub", stored, 0.25, None, None, None, False
    out_blhd, _ = torch.ops.attention_dispatch.library_forward(*qkv, None, None, None, [], *settings)
    assert relative_error(out_blhd.transpose(1, 2), attention(*qkv)[0]) < EPS
