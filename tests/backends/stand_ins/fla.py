"""flash-linear-attention's softmax attention."""

from tests.backends.stand_ins.core import attend, each_sequence, real


def _parallel_attn(q, k, v, scale, window_size, cu_seqlens, sink_bias):
    assert q.shape[:2] == k.shape[:2] and q.shape[3] <= 256 and q.shape[0] * q.shape[2] <= 65535

    def one(q, k, v):
        return attend(q, k, v, scale, None if window_size is None else window_size - 1, 0, sinks=sink_bias)

    if cu_seqlens is None:
        return one(q, k, v)[0]
    assert len(q) == 1
    return each_sequence(one, q[0], k[0], v[0], cu_seqlens, cu_seqlens)[0][None]


FLA = {
    "fla": {"__version__": "0.6.2"},
    "fla.ops": {},
    "fla.ops.attn": {"parallel_attn": real("fla", "parallel_attn", _parallel_attn)},
}
