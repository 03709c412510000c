"""Outside programs are written against these names and signatures. Add to them, and never change one."""

import inspect
import pkgutil

import pytest
import torch

import attention_dispatch
from attention_dispatch import AttentionProvider, conformance, masks, parallel, plotting
from attention_dispatch.cli import COMMANDS
from attention_dispatch.request import Request, Result
from attention_dispatch.scope import settings

CALL = (
    "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False, "
    "attention_kwargs=None, *, provider=None, softcap=None, sinks=None, score_mod=None, return_lse=False)"
)
SIGNATURES = {
    "attention_dispatch": CALL,
    "explain": CALL,
    "attention_provider": "(provider, *, fallback=None, checks=None, **options)",
    "set_default_provider": "(provider, *, fallback=None, checks=None, **options)",
    "apply_provider": "(module, provider, *, fallback=None, checks=None, **options)",
    "dense_start": "(pipe, provider='sparse', *, share=0.2, **options)",
    "install": "(replace=None)",
    "uninstall": "()",
    "bind": "(fn)",
    "record": "()",
    "available_providers": "()",
    "register_provider": "(name, adapter, *, replace=False)",
    "linear_attention": "(query, key, value, *, log_decay=None, beta=None, low_rank=None, bonus=None, "
    "scale=None, initial_state=None, return_state=False, cu_seqlens=None, provider=None)",
    "tune": "(path=None, *, max_error=0.0, providers=None)",
    "audit": "(model, provider='fp8', *, max_error=0.05, **options)",
    "masks.causal": "(align='top_left')",
    "masks.sliding_window": "(left, right=0, *, align='top_left')",
    "masks.key_padding": "(keep)",
    "masks.documents": "(ids, key_ids=None)",
    "masks.packed": "(cu_seqlens, key_cu_seqlens=None)",
    "masks.sequences": "(cu_seqlens=None, key_cu_seqlens=None, *, lengths=None, key_lengths=None, "
    "key_starts=None, window=(None, None), align='top_left')",
    "masks.prefix_lm": "(lengths)",
    "masks.block_sparse": "(blocks, block_size)",
    "masks.Mask.to_dense": "(self, q_len, k_len, *, device=None)",
    "parallel.context_parallel": "(mesh, *, strategy='auto', layout='contiguous', sm_margin=8)",
    "parallel.apply_context_parallel": "(module, mesh, plan=None, *, strategy='auto', layout='contiguous', "
    "gather_logits=True, sm_margin=8)",
    "parallel.CPInput": "(split_dim, expected_dims=None, split_output=False)",
    "parallel.CPOutput": "(gather_dim, expected_dims=None)",
    "parallel.CPAttention": "(*, whole=None, whole_prefix=0, split_prefix=0)",
    "parallel.ParamId": "(name=None, index=None)",
    "parallel.average_gradients": "(module, mesh)",
    "plotting.plot_mask": "(mask, q_len=None, k_len=None, *, batch=0, head=0, tile=(64, 128))",
    "conformance.verify": "(providers=None, *, cases='*', device=None, jobs=0, timeout=300.0, progress=None)",
}
OTHER_NAMES = """
    AttentionProvider AttentionError UnknownProvider ProviderUnavailable UnsupportedCall InvalidArguments
    FallbackWarning masks masks.Mask parallel conformance.Outcome conformance.Report
"""
REQUEST_FIELDS = """
    query key value qkv scale band structure keep bias dropout_p softcap sinks score_mod return_lse features
    batch heads kv_heads q_len k_len head_dim value_dim dtype device capability
"""
PROVIDERS = """
    auto native native_cudnn native_flash native_efficient native_math flex triton fp8 fp8_emulated flash
    flash_varlen flash_3 flash_4 flash_hub flash_3_hub sage_hub xformers transformer_engine sage sage_varlen
    sage_qk_int8_pv_fp16_triton sage_qk_int8_pv_fp16_cuda sage_qk_int8_pv_fp8_cuda
    sage_qk_int8_pv_fp8_cuda_sm90 fla sparse
"""


def test_names():
    exported = set(attention_dispatch.__all__)
    for module in (masks, parallel, plotting, conformance):
        exported |= {f"{module.__name__.partition('.')[2]}.{name}" for name in module.__all__}
    assert exported == {*SIGNATURES, *OTHER_NAMES.split()} - {"masks.Mask.to_dense"}
    assert all(pkgutil.resolve_name(f"attention_dispatch:{name}") is not None for name in exported)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(pkgutil.resolve_name(f"attention_dispatch:{name}")).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == SIGNATURES[name]


def test_what_a_plugin_reads_and_returns():
    request = Request(*torch.zeros(3, 1, 1, 2, 4), scale=1.0)
    assert [name for name in REQUEST_FIELDS.split() if not hasattr(request, name)] == []
    assert Result._fields == ("out", "lse")


def test_providers():
    assert {member.name: member for member in AttentionProvider} == {x.upper(): x for x in PROVIDERS.split()}


def test_variables_and_commands():
    assert {name for names in settings.VARIABLES.values() for name in names} == {
        *(
            f"ATTN_{x}"
            for x in ("PROVIDER", "OPTIONS", "CHECKS", "FALLBACK", "TUNING_FILE", "LINEAR_PROVIDER", "LOG")
        ),
        *("FINETRAINERS_ATTN_PROVIDER", "FINETRAINERS_ATTN_CHECKS"),
    }
    assert set(COMMANDS) == {"list", "verify", "bench", "tune", "audit", "plot-mask", "run"}
