"""torch's private names, each with what stands in if it goes. `dynamo_names` has those that load slowly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.backends import cuda
from torch.fx.node import map_aggregate
from torch.nn.attention import SDPBackend

from attention_dispatch.compat.probing import probe

# F's attribute is the dispatcher once installed.
sdpa = probe("torch._C._nn:scaled_dot_product_attention", F.scaled_dot_product_attention)

# These have public forms, which are slower to call or to import.
is_any_autocast_enabled = probe("torch._C:_is_any_autocast_enabled", lambda: True)
is_tracing = probe("torch._C:_is_tracing", torch.jit.is_tracing)
is_deterministic = probe("torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
set_deterministic = probe("torch._C:_set_deterministic_algorithms", torch.use_deterministic_algorithms)
current_device = probe("torch._C:_cuda_getDevice", torch.cuda.current_device)
is_capturing = probe("torch._C:_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
raw_stream = probe(
    "torch._C:_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
disable_dynamo = probe("torch:_disable_dynamo", torch.compiler.disable)
make_subclass = probe("torch:Tensor._make_subclass", lambda kind, tensor: tensor.detach())
tree_map = probe("torch.utils._pytree:tree_map", lambda function, tree: map_aggregate(tree, function))
# Inductor's way to allocate, in half the time.
empty_on_gpu = probe(
    "torch._C:_dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
flash_enabled = probe("torch._C:_get_flash_sdp_enabled", cuda.flash_sdp_enabled)
efficient_enabled = probe("torch._C:_get_mem_efficient_sdp_enabled", cuda.mem_efficient_sdp_enabled)
math_enabled = probe("torch._C:_get_math_sdp_enabled", cuda.math_sdp_enabled)
cudnn_enabled = probe("torch._C:_get_cudnn_sdp_enabled", cuda.cudnn_sdp_enabled)

functorch_is_active = probe(
    "torch._C:_are_functorch_transforms_active",
    lambda: True,
    "every call counts as under torch.func: only torch's kernels run, with no checks, tune or audit",
)
dispatch_mode_count = probe(
    "torch._C:_len_torch_dispatch_stack",
    lambda: 1,
    "our kernels take more host time, and masks check their values by an assertion",
)
dispatch_modes = probe(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    list,
    "a FLOP counter may miss the first calls to our kernels",
)
without_dispatch_modes = probe(
    "torch.utils._python_dispatch:_disable_current_modes",
    nullcontext,
    "tune and audit don't work under selective checkpointing",
)
graph_task_id = probe(
    "torch._C:_current_graph_task_id",
    lambda: -1,
    "a recompute under `bind` does not get the sdpa_kernel of its forward pass",
)
fused_sdp_choice = probe(
    "torch:_fused_sdp_choice",
    lambda *call, **options: SDPBackend.FLASH_ATTENTION.value,
    "an output may have other strides than SDPA's",
)
assert_async = probe(
    "torch:_assert_async", lambda valid, message: None, "a mask's values go unchecked on a GPU and in a graph"
)
exclude_dispatch_key = probe(
    "torch._C:_SetExcludeDispatchKeyGuard",
    None,
    "outside libraries decline compiled calls that need gradients",
)
stall_gpu = probe("torch.cuda:_sleep", lambda cycles: None, "bench and verify can't hold a GPU back")
end_allocating_to_pool = probe("torch._C:_cuda_endAllocateToPool", lambda gpu, pool: None)
tensors_count_writes = (
    probe("torch:Tensor._version", None, "each call with a BlockMask waits for the GPU") is not None
)

# Through `torch.ops` where the plain function returns its sizes as tensors, which Dynamo can't trace.
flash_on_cpu = probe(
    "torch:_scaled_dot_product_flash_attention_for_cpu", None, "native_flash declines the CPU"
)
flash_on_cuda = probe(
    "torch:ops.aten._scaled_dot_product_flash_attention", None, "native_flash declines GPUs"
)
eager_flash_on_cuda = probe("torch:_scaled_dot_product_flash_attention", flash_on_cuda)
efficient = probe(
    "torch:_scaled_dot_product_efficient_attention", None, "native_efficient declines every call"
)
cudnn = probe("torch:ops.aten._scaled_dot_product_cudnn_attention", None, "native_cudnn declines every call")


def _switch(getter: str, setter: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    loss = "a recompute may not get the sdpa_kernel of its forward pass"
    read, write = probe(f"torch._C:{getter}", None, loss), probe(f"torch._C:{setter}", None, loss)
    return (read, write) if read and write else (lambda: None, lambda value: None)


priority_switch = _switch("_get_sdp_priority_order", "_set_sdp_priority_order")
overrideable_switch = _switch("_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable")


@contextmanager
def with_autograd() -> Iterator[None]:
    """Operators run with autograd switched off, which `enable_grad` alone does not undo."""
    keys, exclude = torch.DispatchKey, exclude_dispatch_key or (lambda key, excluded: nullcontext())
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        yield


def _has_no_memory(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return True
    return False


is_legacy_batched = probe("torch._C._functorch:is_legacy_batchedtensor", _has_no_memory)
is_functorch_wrapped = probe("torch._C._functorch:is_functorch_wrapped_tensor", _has_no_memory)

_knows_dual_level = probe("torch.autograd.forward_ad:_current_level", None) is not None


def may_have_tangents() -> bool:
    """False outside forward-mode differentiation, which spares a look at each tensor."""
    return not _knows_dual_level or forward_ad._current_level >= 0


def write_count(tensor: Tensor) -> int | None:
    """None where torch keeps none."""
    return tensor._version if tensors_count_writes and not tensor.is_inference() else None
