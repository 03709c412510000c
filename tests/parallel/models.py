"""Tiny random models with their inputs, and the comparison of a parallel run with one process's."""

import copy

import torch
import torch.distributed as dist

from attention_dispatch import install, parallel, record, uninstall
from tests.parallel.worlds import mesh_for
from tests.reference import relative_error

# Rounding adds up over a few layers, in this run and in the one that it is compared with.
MODEL_ROUNDING = 100 * torch.finfo(torch.float32).eps


def sharpened(model):
    """Default weights leave attention flat and its share small, which would hide a wrong position."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2 and "embed" not in name:
            torch.nn.init.normal_(parameter, std=1.5 * parameter.shape[1] ** -0.5)
    return model


def wan(image=False, timestep_per_token=False):
    from diffusers import WanTransformer3DModel

    sizes = {"num_attention_heads": 6, "attention_head_dim": 12, "in_channels": 4, "out_channels": 4}
    sizes |= {"text_dim": 16, "freq_dim": 16, "ffn_dim": 32, "num_layers": 2, "rope_max_seq_len": 16}
    model = WanTransformer3DModel(**sizes, **({"image_dim": 8, "added_kv_proj_dim": 72} if image else {}))
    inputs = {
        "hidden_states": torch.randn(2, 4, 5, 6, 14).requires_grad_(),  # 105 tokens.
        "timestep": torch.randint(10, (2, 105) if timestep_per_token else (2,)),
        "encoder_hidden_states": torch.randn(2, 512 if image else 13, 16).requires_grad_(),
        "encoder_hidden_states_image": torch.randn(2, 5, 8) if image else None,
    }
    return sharpened(model), inputs


def flux(text=13, masked=False, controlnet=False):
    from diffusers import FluxTransformer2DModel

    sizes = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 12}
    sizes |= {"num_attention_heads": 6, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    inputs = {
        "hidden_states": torch.randn(2, 101, 4).requires_grad_(),
        "encoder_hidden_states": torch.randn(2, text, 16).requires_grad_(),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2) / 100,
        "img_ids": torch.randint(10, (101, 3)).float(),
        "txt_ids": torch.randint(10, (text, 3)).float(),
    }
    if masked:
        inputs["joint_attention_kwargs"] = {"attention_mask": torch.rand(2, 1, 1, text + 101) < 0.7}
    if controlnet:
        inputs["controlnet_block_samples"] = [torch.randn(2, 101, 72)]
        inputs["controlnet_single_block_samples"] = [torch.randn(2, 101, 72)]
    return sharpened(FluxTransformer2DModel(**sizes, axes_dims_rope=(4, 4, 4))), inputs


def causal_lm(kind="llama", given="plain", implementation="sdpa", **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
    if kind == "gpt2":
        sizes |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(kind, **sizes, bos_token_id=0, eos_token_id=0, **settings)
    install()
    model = AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    tokens, index = torch.randint(1, 50, (2, 101)), torch.arange(101)
    inputs = {"input_ids": tokens, "labels": tokens.masked_fill(index < 33, -100)}
    if given == "padded":
        inputs["attention_mask"] = torch.stack([index >= 30, index < 90]).long()
    if given == "packed":
        inputs |= {"position_ids": torch.stack([index % 40, index % 70]), "use_cache": False}
    return sharpened(model), inputs


def step(model, inputs):
    """The output, with the gradients of the inputs left on them and those of the parameters on the model."""
    output = model(**inputs)
    if "labels" in inputs:
        output.loss.backward()
        return {"loss": output.loss, "logits": output.logits}
    (output[0] * torch.linspace(-1, 2, output[0].numel()).view_as(output[0])).mean().backward()
    return {"out": output[0]}


def gradients(model):
    grads = [each.grad for each in model.parameters()]
    return [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]


def assert_same(results, expected, what):
    for name, wanted in expected.items():
        error = relative_error(results[name], wanted)
        assert error < MODEL_ROUNDING, (what, name, error)


def assert_same_gradients(model, twin):
    grads, expected = gradients(model), gradients(twin)
    # A key bias has a gradient of zero, so each is judged against at least a hundredth of the largest.
    floor = max(grad.norm() for grad in expected) / 100
    for (name, _), grad, wanted in zip(twin.named_parameters(), grads, expected, strict=True):
        error = (grad - wanted).norm() / max(wanted.norm(), floor)
        assert error < MODEL_ROUNDING, (name, error)


def check_model(model, inputs, strategy, layout="contiguous", twin=None, **settings):
    """Compares with the unpatched model on one process, and returns the calls that this rank made."""
    twin, twin_inputs = twin or copy.deepcopy(model), copy.deepcopy(inputs)
    uninstall()
    expected = step(twin, twin_inputs)
    install()
    mesh = mesh_for(strategy)
    parallel.apply_context_parallel(model, mesh, strategy=strategy, layout=layout, **settings)
    with record() as calls:
        results = step(model, inputs)
    parallel.average_gradients(model, mesh)

    if settings.get("gather_logits") is False:
        expected["logits"] = parallel.context_parallel(mesh, layout=layout).split(expected["logits"], 1)
    for name, given in inputs.items():
        if getattr(given, "requires_grad", False):
            dist.all_reduce(given.grad)
            results[name], expected[name] = given.grad / mesh.size(), twin_inputs[name].grad
    assert_same(results, expected, type(model).__name__)
    assert_same_gradients(model, twin)
    return calls
