"""Replayed launches get the new call's addresses. A list stands in for the GPU's launcher."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from attention_dispatch.kernels.runtime import launch, replay

STREAM = 7


@pytest.fixture(params=[False, True], ids=["plain", "inference mode"])
def launched(request):
    with (
        mock.patch.object(replay, "_tapes", {}),
        mock.patch.object(replay, "_allocate", lambda *form: torch.empty_strided(*form[:2], dtype=form[2])),
        mock.patch.object(replay, "raw_stream", lambda device: STREAM),
        mock.patch.object(launch, "raw_stream", lambda device: STREAM),
        torch.inference_mode(request.param),
    ):
        yield []


def launching(launched, arguments_of):
    """A function that launches one kernel. Only a replay passes it a stream."""
    loaded = launch.Loaded(lambda *values: launched.append(values[launch.STREAM_AT :]), (), (), (), {})

    def function(x, y):
        out = x.new_empty(4)
        args = (out, *arguments_of(x, y))
        values = [1, 1, 1, None, *launch._lower(args, [], [])]
        loaded.call(*values)
        if tell := launch.listener.get():
            tell(loaded, args, values)
        return out, None

    return function


def test_views_tuples_and_scratch_follow_the_new_tensors(launched):
    def arguments_of(x, y):
        first, second = x.new_empty(300), x.new_empty(5)
        return x, (y[1:], 3, (first,)), launch.Address(first, 8), launch.Address(None), second

    function, held = launching(launched, arguments_of), []
    for number in range(4):
        x = torch.ones(4)
        y = x if number < 2 else torch.ones(4)  # One tensor while it is recorded, and then two.
        out, nothing = replay.call(function, (x, y))
        held += [x, y, out]
        stream, out_at, x_at, (y_at, three, (first_at,)), inside_first, absent, second_at = launched[-1]
        assert stream == (STREAM if number >= 2 else None)
        assert (out_at, x_at, y_at) == (out.data_ptr(), x.data_ptr(), y.data_ptr() + 4)
        assert (three, inside_first, absent, nothing) == (3, first_at + 8, 0, None)
        assert second_at >= first_at + 1200 or second_at + 20 <= first_at


@pytest.mark.parametrize("zeros", [lambda x: torch.zeros(4), lambda x: x.new_zeros(4)])
def test_zeros_are_zeroed_at_each_replay(launched, zeros):
    function, allocated = launching(launched, lambda x, y: (zeros(x),)), []

    def allocate(shape, strides, dtype):
        allocated.append(torch.ones(shape, dtype=dtype))
        return allocated[-1]

    with mock.patch.object(replay, "_allocate", allocate):
        for _ in range(3):
            replay.call(function, (torch.ones(4), None))
    assert launched[-1] == (STREAM, *(x.data_ptr() for x in allocated))
    assert [x.sum() for x in allocated] == [4, 0]


OUTSIDE = torch.ones(4)


@pytest.mark.parametrize(
    "arguments_of",
    [
        lambda x, y: (x + y,),
        lambda x, y: (x[::2].contiguous(),),
        lambda x, y: (x.double(),),
        lambda x, y: (x.view(2, 2).T.reshape(4),),
        lambda x, y: (OUTSIDE,),
    ],
    ids=["arithmetic", "contiguous", "cast", "reshape", "not an input"],
)
def test_a_call_that_does_more_than_launch_is_never_replayed(launched, arguments_of):
    function = launching(launched, arguments_of)
    for _ in range(4):
        replay.call(function, (torch.ones(4), torch.ones(4)))
    assert [values[0] for values in launched] == [None] * 4


def test_another_geometry_or_alignment_is_not_replayed_from_this_one(launched):
    function = launching(launched, lambda x, y: (x,))
    for x in [torch.ones(4)] * 3 + [torch.ones(5), torch.ones(8)[::2], torch.ones(5)[1:]]:
        replay.call(function, (x, None))
    assert [values[0] for values in launched] == [None, None, STREAM, None, None, None]
