"""Adapters with one fault each, which `verify` must find. All are sound but for that fault."""

import os
import signal
import time
from dataclasses import replace
from functools import partial

import torch

from attention_dispatch.backends import native_math
from attention_dispatch.masks.band import CAUSAL, Band
from attention_dispatch.request import Result


class Planted:
    def __init__(self, run):
        self.run = lambda request, options: run(request)

    def decline(self, request, options):
        return None


def exact(request, **changes):
    return native_math.run(replace(request, **changes), None)


sound = Planted(exact)


def named(name):
    found = globals()[name]
    return found if isinstance(found, Planted) else found()


@Planted
def drops_scale(request):
    return exact(request, scale=request.head_dim**-0.5)


@Planted
def aligns_bottom_right(request):
    return exact(
        request, band=Band(upper=request.k_len - request.q_len) if request.band == CAUSAL else request.band
    )


@Planted
def overwrites_key(request):
    request.key.sub_(request.key.mean(2, keepdim=True))  # As Sage 1 does. The output stays right.
    return exact(request)


@Planted
def drops_mask(request):
    return exact(request, keep=None)


@Planted
def widens_window(request):
    return exact(request, band=request.band._replace(lower=request.band.lower - 1))


@Planted
def drops_softcap(request):
    return exact(request, softcap=None)


@Planted
def drops_sinks(request):
    return exact(request, sinks=None)


@Planted
def drops_dropout(request):
    return exact(request, dropout_p=0.0)


@Planted
def repeats_dropout(request):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return exact(request)


@Planted
def forgets_dropout_scale(request):
    return Result(exact(request).out * (1 - request.dropout_p))


@Planted
def lse_in_base_2(request):
    out, lse = exact(request)
    return Result(out, lse * 1.442695)


@Planted
def drops_lse_gradient(request):
    out, lse = exact(request)
    return Result(out, lse.detach() + 0 * lse)


@Planted
def has_no_backward(request):
    return Result(exact(request).out.detach())


@Planted
def fills_empty_rows(request):
    return Result(exact(request).out + 1e-6)


@Planted
def spoils_one_row(request):
    out = exact(request).out.clone()
    out[0, 0, -1] *= 1.2
    return Result(out)


def in_float16(x):
    """With the 10 bits of TF32."""
    return x + (x.half().to(x.dtype) - x).detach()


@Planted
def obeys_matmul_precision(request):
    if torch.get_float32_matmul_precision() == "highest":
        return exact(request)
    return exact(request, query=in_float16(request.query))


def remembering(fault):
    """A fresh adapter each time, as its fault lies in what it keeps between calls."""
    return lambda: Planted(partial(fault, {}))


@remembering
def keeps_matmul_precision(kept, request):
    """Rounds once the setting differs from the first call's, as a plan that outlives it might."""
    precision = torch.get_float32_matmul_precision()
    is_stale = kept.setdefault("precision", precision) != precision
    return exact(request, query=in_float16(request.query)) if is_stale else exact(request)


@remembering
def replays_old_keys(kept, request):
    """From the third call on, it reads the second's keys."""
    kept[len(kept)] = request.key
    return exact(request, key=kept.get(1, request.key))


@remembering
def keeps_block_mask(kept, request):
    keep = kept.setdefault("keep", request.structure.to_dense(request.q_len, request.k_len))
    return exact(request, structure=None, keep=keep)


@remembering
def keeps_gradient_strides(kept, request):
    out = exact(request).out
    out.register_hook(lambda grad: grad.as_strided(grad.shape, kept.setdefault("strides", grad.stride())))
    return Result(out)


@Planted
def hides_low_bias(request):
    return exact(request, bias=None, keep=request.bias > -6e4)


def by_hand(request, edit_scores=lambda scores: scores, softmax=lambda scores: scores.softmax(-1)):
    query, key, value = (x.float() for x in request.qkv)
    scores = edit_scores(query @ key.mT) * request.scale
    scores = scores if request.keep is None else scores.masked_fill(~request.keep, -torch.inf)
    return Result((softmax(scores) @ value).to(request.dtype))


@Planted
def rounds_the_row_max(request):
    def softmax(scores):
        weights = (scores - scores.amax(-1, keepdim=True) * (1 - 2**-23)).exp()
        return weights / weights.sum(-1, keepdim=True)

    return by_hand(request, softmax=softmax)


def with_hook(hook):
    def edit(x):
        x = x.clone()
        x.register_hook(hook)
        return x

    return edit


@Planted
def overflows_in_the_backward(request):
    narrow = with_hook(lambda grad: grad.half().float())
    return by_hand(request, softmax=lambda scores: narrow(scores.softmax(-1)))


@Planted
def loses_a_large_lse(request):
    def softmax(scores):
        """The backward's weights come from a log-sum-exp that is off by a few roundings."""
        lse = scores.detach().logsumexp(-1, keepdim=True)
        return (scores - lse * (1 + 2**-22)).exp()

    out = by_hand(request, softmax=softmax).out
    return Result(exact(request).out.detach() + (out - out.detach()))


@Planted
def overflows_at_a_low_lse(request):
    """As cuDNN, which weighs a filler key of score 0 by exp(-lse), and multiplies that by 0."""
    lse = exact(request, return_lse=True).lse.detach()
    return by_hand(request, with_hook(lambda grad: grad + 0 * (-lse[..., None]).exp()))


@Planted
def misaligns_expanded_heads(request):
    if request.key.stride(1):
        return exact(request)
    out = exact(request).out.clone()
    out[:, :, -1] = exact(request, band=Band()).out[:, :, -1]
    return Result(out)


@Planted
def rounds_strides_down(request):
    key = request.key
    strides = [stride - stride % 8 for stride in key.stride()[:3]]
    return exact(request, key=key.as_strided(key.shape, (*strides, 1)))


@Planted
def trusts_alignment_when_compiled(request):
    if not torch.compiler.is_compiling() or request.key.is_contiguous():
        return exact(request)
    return exact(request, key=request.key.roll(1, -1))


@Planted
def rounds_nan_away(request):
    return exact(request, query=request.query.nan_to_num(), key=request.key.nan_to_num())


@Planted
def rounds_nan_away_in_the_backward(request):
    return exact(request, key=with_hook(torch.nan_to_num)(request.key))


@Planted
def spreads_nan(request):
    return Result(exact(request).out + 0 * request.key.sum())


@Planted
def divides_by_the_channel(request):
    largest = request.value.float().abs().amax(2, keepdim=True)
    return Result(exact(request).out * (largest / largest).to(request.dtype))


@Planted
def stores_dim_before_length(request):
    return Result(exact(request).out.mT.contiguous().mT)


def centred(request):
    """Takes the mean of all keys off, and rounds: right to a rounding, which hidden keys then decide."""
    key = request.key
    return exact(request, key=key - key.mean(2, keepdim=True))


class Lossy(Planted):
    LOSSY = True


class LossyForInference(Lossy):
    def decline(self, request, options):
        return "it has no backward" if request.needs_grad else None


shares_the_key_mean = Lossy(centred)
shares_the_key_mean_in_inference = LossyForInference(centred)
drops_mask_in_inference = LossyForInference(lambda request: exact(request, band=Band()))


@Lossy
def keeps_the_key_offset_in_the_backward(request):
    """The scores' gradients are off by a few percent, so a row's no longer sum to zero."""
    return by_hand(request, with_hook(lambda grad: grad.mul(256).to(torch.float8_e4m3fn).float() / 256))


@Lossy
def rounds_again_for_the_backward(request):
    """The backward's weights come from queries that were rounded anew, and the forward's log-sum-exp."""
    query, key, value = (x.float() for x in request.qkv)
    step = query.detach().abs().amax(-1, keepdim=True) / 127
    query = query + ((query / step).round() * step - query).detach()
    forward = query @ key.mT * request.scale
    again = query.bfloat16().float() @ key.mT * request.scale
    backward = (again - forward.logsumexp(-1, keepdim=True)).exp().detach() @ value
    out = forward.softmax(-1) @ value.detach() + (backward - backward.detach())
    return Result(out.to(request.dtype))


@Planted
def launches_on_the_default_stream(request):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return exact(request)


@Planted
def forgets_to_join_the_default_stream(request):
    torch.cuda.current_stream().synchronize()
    return launches_on_the_default_stream.run(request, None)


@Planted
def waits_for_the_gpu(request):
    return exact(request, scale=request.scale + 0 * request.query.sum().item())


@remembering
def reads_the_mask_before_the_capture(kept, request):
    if not torch.cuda.is_current_stream_capturing():
        kept["keep"] = request.keep.clone()
    return exact(request, keep=kept["keep"])


class Declines(Planted):
    def decline(self, request, options):
        return "needs another GPU"


@Planted
def raises(request):
    raise RuntimeError("no kernel image")


@Planted
def crashes(request):
    if request.band == CAUSAL:
        os.kill(os.getpid(), signal.SIGKILL)
    return exact(request)


@Planted
def hangs(request):
    if note := os.environ.get("PLANTED_NOTE"):
        open(note, "w").close()
    time.sleep(600)
