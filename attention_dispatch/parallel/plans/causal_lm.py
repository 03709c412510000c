"""The plan for transformers' causal LMs.

The model makes its mask and its positions for the whole sequence, as on one process, so padding, windows and
packed documents keep their meaning. Only the decoder layers are given slices.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.errors import AttentionError, InvalidArguments, UnsupportedCall
from attention_dispatch.parallel.attention.context import ContextParallel
from attention_dispatch.parallel.plans.entries import Around, CPInput, CPOutput, Inputs, Plan
from attention_dispatch.scope.state import state

_IMPLEMENTATIONS = ("sdpa", "attention_dispatch")
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_SLICED_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_CACHES = ("cache", "past_key_values")  # Newer releases, then older ones.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod")  # Where a wrapper holds the layer proper.
_IGNORED_LABEL = -100


def causal_lm_plan(model: Any, gather_logits: bool) -> Plan:
    name, config = type(model).__name__, model.config.get_text_config()
    count = config.num_hidden_layers
    lists = {n: each for n, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)}
    stacks = [n for n, each in lists.items() if len(each) == count]
    other_mixers = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if not stacks or other_mixers or any(isinstance(each, torch.nn.Conv1d) for each in model.modules()):
        raise InvalidArguments(
            f"{name} is not a plain stack of full or sliding attention layers, so has no plan; pass plan="
        )
    first = lists[stacks[0]][0]
    layer = next(each for each in first.modules() if not any(hasattr(each, name) for name in _WRAPPED))
    positions = {"position_embeddings": CPInput(-2), "position_ids": CPInput(-1)}
    taken = inspect.signature(layer.forward).parameters
    plan: dict[str, Any] = {
        "": _CausalLM(model, count, gather_logits),
        f"{stacks[0]}.*": {key: split for key, split in positions.items() if key in taken},
        f"{stacks[0]}.0": [{"hidden_states": CPInput(1, 3)}],
    }
    # Some models reshape the last hidden states to the input's length, so these are always gathered.
    plan.setdefault(f"{stacks[0]}.{count - 1}", []).append(CPOutput(1, 3))
    if not gather_logits:
        head = model.get_output_embeddings()
        plan[next(n for n, each in model.named_modules() if each is head)] = {0: CPInput(1, 3)}
    return plan


@dataclass
class _CausalLM(Around):
    model: Any
    layers: int
    gather_logits: bool

    def __call__(self, context: ContextParallel, inputs: Inputs, proceed: Callable[[], Any]) -> Any:
        self._check(context, inputs)
        labels = None if self.gather_logits else inputs.get("labels")
        if labels is not None:
            inputs.set("labels", None)
        output = proceed()
        sharding: Any = state.interceptor
        if 0 < sharding.tally.calls < self.layers:
            raise AttentionError(
                f"only {sharding.tally.calls} of {self.layers} layers called the dispatcher, so the others "
                "saw only their own slice; pass a plan that suits this model"
            )
        loss = None if labels is None else self._loss(context, inputs, labels, output[0])
        if not isinstance(output, Mapping):
            return output if loss is None else (loss, *output)
        # The cache holds one slice, and decoding from it would be wrong.
        fields = {name: value for name, value in output.items() if name not in _CACHES}
        return type(output)(**(fields if loss is None else {**fields, "loss": loss}))

    def _check(self, context: ContextParallel, inputs: Inputs) -> None:
        config = self.model.config.get_text_config()
        if config._attn_implementation not in _IMPLEMENTATIONS:
            raise UnsupportedCall(
                f"the model's attn_implementation is {config._attn_implementation!r}, which never reaches "
                "the dispatcher; load it with attn_implementation='attention_dispatch' or 'sdpa'"
            )
        if any(inputs.get(name) is not None for name in _CACHES):
            raise UnsupportedCall(
                "context parallelism can't decode from a cache; remove() it before generating"
            )
        for name in _SLICED_OUTPUTS:
            if getattr(config, name, False) if inputs.get(name) is None else inputs.get(name):
                raise UnsupportedCall(f"{name} would cover only this rank's slice; pass {name}=False")
        keep = inputs.get("logits_to_keep")
        if not self.gather_logits and (isinstance(keep, Tensor) or keep):
            raise UnsupportedCall("logits_to_keep needs the whole sequence; apply with gather_logits=True")
        tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs.get("input_ids")
        # transformers takes a slice of one token for a decoding step, and drops the causal mask.
        if tokens is not None and tokens.shape[1] < (fewest := 2 * context._ranks.size):
            raise UnsupportedCall(
                f"the sequence has {tokens.shape[1]} tokens; pass at least {fewest}, two a rank"
            )

    def _loss(self, context: ContextParallel, inputs: Inputs, labels: Tensor, logits: Tensor) -> Any:
        ignored = inputs.kwargs.get("ignore_index", _IGNORED_LABEL)
        targets = inputs.get("shift_labels")
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
        count = inputs.get("num_items_in_batch")
        own_targets = context.split(targets, -1)
        share = self.model.loss_function(
            logits=logits,
            labels=own_targets,
            shift_labels=own_targets,
            vocab_size=logits.shape[-1],
            num_items_in_batch=(targets != ignored).sum() if count is None else count,
            ignore_index=ignored,
        )
        return context.gather(share[None], 0).sum()
