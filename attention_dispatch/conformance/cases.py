"""The cases of softmax attention.

Each dtype, head size and family costs a compiling provider seconds, and more with a backward. So most cases
share bfloat16 and head size 128, which every GPU backend takes.
"""

import math
from dataclasses import replace
from functools import partial

import torch

from attention_dispatch.conformance import edits as e
from attention_dispatch.conformance import mask_edits as m
from attention_dispatch.conformance import procedures as p
from attention_dispatch.conformance import streams
from attention_dispatch.conformance.calls import Case

_DIM_64 = (2, 4, 333, 64)
_DIM_32 = (2, 4, 64, 32)
_PADDED = m.key_mask((0, 140), (300, None))
_DENSE = m.random_mask(None, 1, None, None)
_float32 = partial(Case, shape=_DIM_64, dtype=torch.float32)

_PLAIN = [
    Case("plain", "plain"),
    Case("scale", "plain", (e.passing(scale=0.3),)),
    Case("gqa", "plain", kv_heads=2),
    Case("cross", "plain", k_len=77),
    Case("decode", "plain", shape=(2, 4, 1, 128), k_len=333, kv_heads=1),
    Case("one-key", "plain", k_len=1),
    Case("lse", "lse", lse=True),
    Case("lse-halves", "keys", lse=True, procedure=p.halves),
    Case("float16", "plain", shape=_DIM_64, dtype=torch.float16),
    _float32("float32", "plain"),
    Case("float64", "plain", shape=_DIM_64, dtype=torch.float64),
    _float32("float32-matmul-high", "keys", (_PADDED,), procedure=p.matmul_precision),
    Case("autocast-mixed", "plain", (e.mixed_under_autocast,)),
    *(Case(f"dim-{dim}", "plain", shape=(2, 4, 150, dim)) for dim in (40, 64, 72, 80, 96, 160, 256)),
    Case("value-dim", "value-dim", value_dim=64),
]

_LAYOUTS = [
    Case("transposed", "layout", (e.transposed,)),
    Case("fused", "layout", (e.fused,)),
    Case("last-stride-2", "layout", (e.last_stride_2,)),
    Case("unaligned", "layout", (e.unaligned,)),
    Case("unaligned-batch", "layout", (e.unaligned_stride(0),)),
    Case("unaligned-heads", "layout", (e.unaligned_stride(1),)),
    Case("unaligned-compiled", "plain", shape=(2, 4, 150, 64), procedure=p.compiled_slices),
    Case("cache-slice", "layout", (e.cache_slice,)),
    Case("broadcast-keys", "layout", (e.shared_keys,)),
    Case("expanded-keys", "layout", (e.expanded_keys,)),
    Case("three-dims", "layout", (e.no_batch,)),
    Case("five-dims", "layout", (e.two_batch_dims,)),
    Case("output-layout", "keys", (_PADDED,), procedure=p.output_layout),
    Case("output-layout-transposed", "keys", (_PADDED, e.transposed), procedure=p.output_layout),
    _float32("output-layout-float32", "keys", (_PADDED,), procedure=p.output_layout),
]

_VALUES = [
    Case("sharp-queries", "plain", (e.sharp_queries,)),
    Case("offset-values", "plain", (e.offset_values,), lossy_bound=0.01),
    Case("dominant-key", "plain", (e.dominant_key,), lossy_bound=0.08),
    Case("zero-value-channel", "plain", (e.zero_value_channel,)),
    Case("zero-value-head", "plain", (e.zero_value_head,)),
    Case("zero-query-block", "plain", (e.zero_query_block,)),
    Case("long-sum", "plain", (e.offset_values,), (1, 1, 64, 128), lossy_bound=0.01, procedure=p.long_sum),
    Case("large-scores", "dense", (e.huge_equal_scores, _DENSE), (2, 4, 150, 64), k_len=270),
    Case("nan-query", "plain", (e.nan_query,), procedure=p.nan),
    Case("nan-key", "plain", (e.nan_key,), procedure=p.nan),
]

_UNSEEN = [
    Case("unseen-causal", "causal", (m.is_causal,), procedure=p.unseen),
    Case("unseen-window", "band", (m.window(100),), procedure=p.unseen),
    Case("unseen-documents", "runs", (m.documents,), procedure=p.unseen),
    Case("unseen-dense", "dense", (m.documents, m.as_dense), procedure=p.unseen),
    Case("unseen-padding", "keys", (_PADDED,), procedure=p.unseen),
]

_CAUSAL = [
    Case("causal", "causal", (m.is_causal,)),
    Case("causal-scale", "causal", (m.is_causal, e.passing(scale=0.3))),
    Case("causal-gqa", "causal", (m.is_causal,), kv_heads=2),
    Case("causal-whole-tiles", "causal", (m.is_causal,), shape=(1, 4, 512, 128)),
    Case("causal-transposed", "causal", (m.is_causal, e.transposed)),
    Case("causal-fused", "causal", (m.is_causal, e.fused)),
    Case("causal-last-stride-2", "causal", (m.is_causal, e.last_stride_2)),
    Case("causal-unaligned", "causal", (m.is_causal, e.unaligned)),
    Case("causal-float16", "causal", (m.is_causal,), shape=_DIM_64, dtype=torch.float16),
    _float32("causal-expanded", "causal", (m.is_causal, e.expanded_keys), shape=(1, 4, 65, 64), k_len=100),
    Case("causal-lse", "lse", (m.is_causal,), lse=True),
    Case("causal-2x5", "causal", (m.is_causal,), shape=(2, 4, 2, 128), k_len=5),
    Case("causal-5x2", "causal", (m.is_causal,), shape=(2, 4, 5, 128), k_len=2),
    Case("causal-more-keys", "causal", (m.is_causal,), k_len=400),
    Case("causal-fewer-keys", "causal", (m.is_causal,), k_len=77),
    Case("bottom-right-more-keys", "band", (m.causal_bottom_right,), k_len=400),
    Case("bottom-right-fewer-keys", "band", (m.causal_bottom_right,), k_len=77, lse=True),
    Case("causalbias-upper-left", "causal", (m.causal_bias_upper_left,), k_len=400),
    Case("causalbias-lower-right", "band", (m.causal_bias_lower_right,), k_len=400),
    Case("window-3", "band", (m.window(3),), shape=(2, 4, 16, 128)),
    Case("window-causal", "band", (m.window(100),)),
    Case("window-both-sides", "band", (m.window(100, 20),)),
    Case("window-bottom-right", "band", (m.window(100, bottom_right=True),), k_len=400),
]

_TENSOR_MASKS = [
    Case("keys-right-padded", "keys", (m.key_mask((44, None)),), shape=_DIM_32),
    Case("keys-left-padded", "keys", (m.key_mask((0, 20)),), shape=_DIM_32),
    Case("keys-with-holes", "keys", (m.key_mask((10, 20), (40, 45)),), shape=_DIM_32),
    Case("keys-not-queries", "keys", (m.key_mask((11, None)),), shape=(1, 4, 256, 32), k_len=16),
    Case("keys-gqa", "keys", (_PADDED,), kv_heads=2),
    Case("keys-all-hidden", "keys", (m.key_mask((0, None)),), lse=True),
    Case("keys-and-causal", "keys", (m.key_mask((0, 140)), m.is_causal)),
    Case("keys-as-float", "key-bias", (m.key_mask((0, 140)), m.as_float(-math.inf))),
    Case("keys-hidden-and-loud", "keys", (m.loud_hidden_keys,), shape=(2, 4, 150, 64), k_len=270),
    Case("key-bias", "key-bias", (m.key_bias,)),
    Case("dense", "dense", (m.random_mask(None, None, None, None),)),
    Case("dense-two-dims", "dense", (m.random_mask(None, None),)),
    Case("dense-documents", "dense", (m.documents, m.as_dense)),
    Case("dense-empty-row", "dense", (m.empty_row,)),
    Case("dense-over-queries", "dense", (m.random_mask(None, 1, None, 1),), (2, 4, 150, 64), k_len=270),
    Case("dense-fresh-masks", "dense", (m.documents,), procedure=p.fresh_masks),
    Case("float-inf", "bias", (m.empty_row, m.as_float(-math.inf))),
    Case("float-min-first-tile", "bias", (m.first_tile_hidden, m.as_float(None)), shape=(2, 12, 441, 64)),
    Case("float-low", "bias", (m.low_bias(-1e30),)),
    # Beside 65,504, float32 holds a score in steps of 4 eps of float16, and of 8 eps once it is in base 2.
    Case("float-low-float16", "bias", (m.low_bias(-65504),), _DIM_64, dtype=torch.float16, slack=8),
    Case("bias", "bias", (m.bias,)),
]

_varlen = partial(Case, shape=(1, 4, 333, 128), k_len=400)
_STRUCTURED_MASKS = [
    Case("key-padding", "keys", (m.key_padding,)),
    Case("documents", "runs", (m.documents,)),
    Case("documents-causal", "runs", (m.documents, m.is_causal)),
    Case("documents-scattered", "runs", (m.scattered_documents,)),
    Case("packed-causal", "runs", (m.packed, m.is_causal), shape=(1, 4, 333, 128)),
    _varlen("sequences-bottom-right", "structure", (m.sequences(None, "bottom_right"),)),
    _varlen("sequences-window", "structure", (m.sequences(100, "top_left"),)),
    _varlen("sequences-alibi", "score-mod", (m.alibi,)),
    Case("sequences-prefill", "structure", (m.cache_rows,), k_len=1100),
    Case("prefix-lm", "structure", (m.prefix_lm,)),
    Case("block-sparse", "structure", (m.block_sparse,)),
    Case("window-or-first-keys", "structure", (m.window_or_first_keys,)),
    Case("window-and-bias", "bias", (m.window_and_bias,)),
    Case("blockmask", "structure", (m.block_mask,)),
    Case("blockmask-changing", "structure", shape=(2, 4, 128, 128), procedure=p.changing_mask_mod),
]

_ARGUMENTS = [
    # On normal inputs a cap of 20 changes too little to be missed if it were dropped.
    Case("softcap", "softcap", (e.sharp_queries, e.passing(softcap=20.0))),
    Case("softcap-tight", "softcap", (m.is_causal, e.sharp_queries, e.passing(softcap=2.0))),
    Case("sinks", "sinks", (m.is_causal, e.sinks), lse=True),
    Case("score-mod", "score-mod", (e.score_mod,)),
    Case("dropout", "dropout", (e.dropout(0.5),), k_len=128, procedure=p.dropout),
    # Not a half, where confusing p with 1 - p would go unseen.
    Case("dropout-causal", "dropout", (m.is_causal, e.dropout(0.25)), (2, 4, 128, 128), procedure=p.dropout),
]

_decode = partial(Case, shape=(2, 8, 1, 128), k_len=2500, kv_heads=2)
_SIZES = [
    Case("short", "plain", shape=(256, 4, 16, 64)),
    Case("short-dense", "dense", (_DENSE,), (6, 4, 40, 128)),
    Case("short-bias", "bias", (m.bias,), (6, 4, 49, 32)),
    Case("short-keys-gqa", "keys", (m.key_mask((90, None)),), (2, 4, 121, 64), kv_heads=2),
    _decode("decode-long", "lse", lse=True),
    _decode("decode-static-cache", "keys", (m.key_mask((0, 200), (900, None)),)),
    _decode("decode-sequences", "structure", (m.cache_rows,), shape=(2, 8, 3, 128)),
    _decode("decode-few-queries", "dense", (_DENSE,), shape=(2, 8, 5, 128)),
    Case("wide-causal-gqa", "causal", (m.is_causal,), (1, 4, 333, 512), kv_heads=2),
    Case("wide-keys", "keys", (_PADDED,), (1, 2, 333, 320)),
    Case("narrow-values", "value-dim", (m.is_causal,), (1, 4, 333, 192), value_dim=128),
]

_FORWARD = [
    *(*_PLAIN, *_LAYOUTS, *_VALUES, *_UNSEEN, *_CAUSAL),
    *(*_TENSOR_MASKS, *_STRUCTURED_MASKS, *_ARGUMENTS, *_SIZES),
]
# These run a second time with a backward: providers that have none must still be tried without.
_TRAINED = """
    plain gqa cross lse float32 dim-72 transposed last-stride-2 broadcast-keys
    causal causal-scale causal-gqa causal-float16 causal-fewer-keys bottom-right-fewer-keys window-causal
    keys-gqa dense-empty-row bias documents-causal softcap-tight sinks dropout-causal
    float32-matmul-high unaligned-batch nan-query nan-key unseen-causal
    short short-dense short-bias short-keys-gqa wide-causal-gqa narrow-values
    sequences-bottom-right sequences-alibi
""".split()  # noqa: SIM905
_BY_NAME = {case.name: case for case in _FORWARD}
_BACKWARD = [
    *(replace(_BY_NAME[name], name=f"grad-{name}", gradients="right") for name in _TRAINED),
    Case("grad-of-sum", "causal", (m.is_causal, e.gradient_of_sum), gradients="right"),
    Case("grad-opposed", "dense", (e.opposed, m.all_true), shape=(1, 1, 704, 64), gradients="finite"),
    Case("grad-opposed-decode", "plain", (e.opposed,), (1, 4, 1, 64), k_len=128, gradients="finite"),
    Case(
        "grad-alternating", "plain", shape=(2, 4, 128, 64), gradients="right",
        procedure=p.alternating_gradients,
    ),
    Case(
        "grad-scaled-loss", "dense", (m.triples, e.loss_scale), _DIM_64, dtype=torch.float16,
        gradients="right", procedure=p.overflow,
    ),
    # float32 holds these scores in steps of 2 eps of float16. In 8 bits nothing is left of them.
    Case(
        "grad-far-opposed", "dense", (e.far_opposed, _DENSE), _DIM_64, dtype=torch.float16,
        gradients="right", slack=2, cancelling=("query", "key"), lossy_bound=math.inf,
    ),
    Case(
        "grad-offset-keys", "plain", (e.offset_keys,), (1, 1, 128, 64), gradients="right",
        cancelling=("query",),
    ),
    # Beside 60, 8 bits hold a query in steps of 0.5, which moves each score by about 0.14. The shared offset
    # may give one key every row's weight: rounding the inputs alone then moves dK by up to 90%.
    Case(
        "grad-outlier-channels", "plain", (e.outlier_channels,), (1, 1, 2048, 128), gradients="right",
        cancelling=("query",), saturating=("key",), lossy_bound=0.15,
    ),
]  # fmt: skip

_ON_STREAMS = """
    plain dense documents-causal decode-static-cache decode-sequences grad-causal grad-keys-gqa
""".split()  # noqa: SIM905
_STREAMS = [
    replace(case, name=f"{prefix}-{case.name}", procedure=procedure, needs_gpu=True)
    for case in (*_FORWARD, *_BACKWARD)
    if case.name in _ON_STREAMS
    for prefix, procedure in (("stream", streams.side_stream), ("graph", streams.cuda_graph))
]

_HUGE = [
    Case("huge-gqa-memory", "keys", (m.key_mask((8000, None)),), (1, 32, 8192, 128), 8, procedure=p.memory),
    Case("huge-offsets", "causal", (m.is_causal, e.fused), shape=(1, 56, 100_000, 128)),
    Case("huge-batch", "causal", (m.is_causal,), shape=(65_600, 1, 16, 128)),
]

_HUGE_ON_GPU = [replace(case, huge=True, needs_gpu=True, rounds=1) for case in _HUGE]
CASES = (*_FORWARD, *_BACKWARD, *_STREAMS, *_HUGE_ON_GPU)
