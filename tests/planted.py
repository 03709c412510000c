"""Adapters with one fault each, which `verify` must find. All are sound but for that fault."""

import os
import signal
import time
from dataclasses import replace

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
    time.sleep(600)
