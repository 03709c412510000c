"""The plans that we ship. They go by class names, so neither diffusers nor transformers is imported."""

from collections.abc import Callable
from typing import Any

import torch

from attention_dispatch.errors import InvalidArguments, UnsupportedCall
from attention_dispatch.parallel.attention.context import ContextParallel
from attention_dispatch.parallel.attention.marks import CPAttention, ParamId
from attention_dispatch.parallel.plans.causal_lm import causal_lm_plan
from attention_dispatch.parallel.plans.entries import Around, CPInput, CPOutput, Inputs, Plan


class _IfPerToken(CPInput):
    """Wan 2.2 may give each token its own timestep, in a second dimension."""

    def applied(self, context: ContextParallel, tensor: torch.Tensor, where: str) -> torch.Tensor:
        return tensor if tensor.dim() < 2 else super().applied(context, tensor, where)


class _FluxInputs(Around):
    def __call__(self, context: ContextParallel, inputs: Inputs, proceed: Callable[[], Any]) -> Any:
        if "ip_adapter_image_embeds" in (inputs.get("joint_attention_kwargs") or {}):
            raise UnsupportedCall(
                "Flux's IP-Adapter attends to split and to whole keys inside one module, which a plan "
                "can't tell apart; run it without context parallelism"
            )
        # Attention takes a split prefix in rank order, whatever the layout of the rest.
        in_rank_order = ContextParallel(context._ranks, context._setup._replace(layout="contiguous"))
        for name in ("encoder_hidden_states", "txt_ids"):
            inputs.set(name, in_rank_order.split(inputs.get(name), -2))
        return proceed()


_TOKENS = CPInput(1, 3)

_WAN: Plan = {
    "": {"timestep": _IfPerToken(1)},
    "rope": {0: CPInput(1, 4, split_output=True), 1: CPInput(1, 4, split_output=True)},
    "blocks.0": {"hidden_states": _TOKENS},
    "blocks.*.attn2": CPAttention(whole="keys"),
    "proj_out": CPOutput(1, 3),
}

# The text is split too: whole, it would be half of a rank's tokens on 8 ranks at 1024 px.
_JOINT = CPAttention(split_prefix=ParamId("encoder_hidden_states"))
_CONTROLNET = {"controlnet_block_samples": _TOKENS, "controlnet_single_block_samples": _TOKENS}
_FLUX_ENDS: Plan = {
    "": [_FluxInputs(), {"hidden_states": _TOKENS, "img_ids": CPInput(-2), **_CONTROLNET}],
    "proj_out": CPOutput(1, 3),
}


def plan_for(module: Any, gather_logits: bool) -> tuple[torch.nn.Module, Plan]:
    """The model proper, inside any wrapper of DDP's or PEFT's, and its plan."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        module = module.module
    if hasattr(module, "get_base_model"):
        module = module.get_base_model()
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(module).__mro__}
    is_causal_lm = any(name.endswith(("ForCausalLM", "LMHeadModel")) for _, name in classes)
    if is_causal_lm and ("transformers", "PreTrainedModel") in classes:
        return module, causal_lm_plan(module, gather_logits)
    if not gather_logits:
        raise InvalidArguments(
            f"gather_logits is for a causal LM, not a {type(module).__name__}; leave it out"
        )
    if ("diffusers", "WanTransformer3DModel") in classes:
        return module, _WAN
    if ("diffusers", "FluxTransformer2DModel") in classes:
        stacks = "transformer_blocks", "single_transformer_blocks"
        return module, {**_FLUX_ENDS, **{f"{name}.*": _JOINT for name in stacks if getattr(module, name)}}
    raise InvalidArguments(
        f"no plan is known for {type(module).__name__}; pass plan=. Plans are shipped for diffusers' "
        "WanTransformer3DModel and FluxTransformer2DModel, and for transformers' causal LMs"
    )
