"""What the dispatcher asks while it is traced. torch 2.11 gets the plain forms of these wrong."""

from unittest import mock

import torch

from attention_dispatch import request
from attention_dispatch.compat import tracing


class Asking(torch.nn.Module):
    def forward(self, x):
        return x + (1 if tracing.is_exporting() else 0)


def test_compiling_is_not_exporting():
    zero = torch.zeros(())
    assert torch.compile(Asking(), backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(Asking(), (zero,)).module()(zero) == 1


def test_a_trace_can_compare_capabilities():
    @torch.compile(backend="eager", fullgraph=True)
    def compare(x):
        capability = request.capability_of(0)
        return x + 1, [capability >= (8, 9), capability < (8, 9), capability in ((8, 0), (9, 0))]

    with mock.patch.dict(request._generations, {0: 90}):
        assert compare(torch.zeros(()))[1] == [True, False, True]
