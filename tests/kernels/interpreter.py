"""Triton's interpreter, with its arithmetic made that of a GPU and its slowest parts cut out."""

import contextlib
import dataclasses
from unittest import mock

import torch


@contextlib.contextmanager
def mended():
    from triton.runtime import interpreter

    patch_tensor, patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    convert_float = interpreter._convert_float

    def patch_tensor_for_new_numpy(tensor, scope):
        # Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call_without_patching_again(self, *args, **kwargs):
        # The launch has patched the language. Triton repeats that, for milliseconds, in each nested call.
        return self.rewrite()(*args, **kwargs)

    def patch_whole_language(fn):
        return patch_language(mock.Mock(__globals__={"tl": interpreter.tl, "core": interpreter.tl.core}))

    tl, builder = interpreter.tl, interpreter.interpreter_builder
    create_dot = builder.create_dot

    def convert_float_rightly(data, source, target, rounding):
        # Triton's own rounding to FP8 loses the carry into the exponent, and it truncates to bfloat16.
        if (source, target) == (tl.float32, tl.float8e4nv):
            return torch.tensor(data).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.astype("uint32") << 16
        return convert_float(data, source, target, rounding)

    def dot_in_bfloat16_too(a, b, *rest):
        in_16_bits = a.dtype.scalar in (tl.bfloat16, tl.float16)
        # Triton multiplies a bfloat16's bits as if they were an integer.
        if a.dtype.scalar == tl.bfloat16:
            a, b = builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32)
        if (
            in_16_bits
        ):  # numpy sums each column in an order of its own, so equal keys would get unequal scores.
            exact = (a.data.astype("float64") @ b.data + rest[0].data).astype("float32")
            return interpreter.TensorHandle(exact, tl.float32)
        return create_dot(a, b, *rest)

    compare = builder.binary_op

    def compare_to_bool(a, b, operation):
        # A comparison keeps its operands' type, so a broadcast turns it into a mask that Triton 3.9 refuses.
        result = compare(a, b, operation)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    reduce_by_element = interpreter.ReduceOps.generic_reduce

    def reduce_at_once(self, tensors):
        # It knows only its own reductions by name, and takes seconds over a tile with any other.
        if self.combine_fn.fn.__name__ != "larger_or_nan":
            return reduce_by_element(self, tensors)
        largest = tensors[0].handle.data.max(self.axis, keepdims=self.keep_dims)
        return [self.to_tensor(largest, tensors[0].dtype)]

    # The interpreter works out whether each sum overflows, and then asserts nothing unless it is debugging.
    with (
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", reduce_at_once),
        mock.patch.object(builder, "binary_op", compare_to_bool),
        mock.patch.object(builder, "create_dot", dot_in_bfloat16_too),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor_for_new_numpy),
        mock.patch.object(interpreter, "_convert_float", convert_float_rightly),
        mock.patch.object(interpreter, "_patch_lang", patch_whole_language),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_without_patching_again),
    ):
        yield
