"""Tiny transformers and diffusers models with random weights, and inputs for them."""

import diffusers
import torch
import transformers

LAYERS = 2
LENGTH = 14

_COMMON = dict(
    vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=LAYERS, num_attention_heads=4,
    num_key_value_heads=2, head_dim=8, pad_token_id=0, bos_token_id=None, eos_token_id=None,
    initializer_range=0.2,  # Large, so that attention is far from uniform.
)  # fmt: skip
_DECODERS = {
    "llama": {},
    "mistral": dict(sliding_window=5),
    "gemma2": dict(sliding_window=5, attn_logit_softcapping=1.0, query_pre_attn_scalar=3),
    "gpt_oss": dict(sliding_window=5, num_local_experts=2, num_experts_per_tok=2),
    "llama4_text": dict(attention_chunk_size=4, intermediate_size_mlp=32, num_local_experts=2),
    "doge": dict(keep_window_size=6),
}


def decoder(kind, implementation="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**_COMMON, **_DECODERS[kind], **changes})
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def tokens(form):
    """Model inputs, and which positions hold real tokens."""
    ids = torch.randint(1, 64, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    real = torch.ones(2, LENGTH, dtype=torch.bool)
    if form == "packed":
        rows = [torch.cat([torch.arange(n) for n in lengths]) for lengths in ((8, 1, 5), (3, 11))]
        return dict(input_ids=ids, position_ids=torch.stack(rows), use_cache=False), real
    real[1, {"left": slice(4), "right": slice(-4, None), "plain": slice(0)}[form]] = False
    return dict(input_ids=ids * real, attention_mask=real.long()), real


def flux():
    torch.manual_seed(0)
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    inputs = dict(
        hidden_states=torch.randn(2, 20, 4), encoder_hidden_states=torch.randn(2, 7, 32),
        pooled_projections=torch.randn(2, 32), timestep=torch.rand(2),
        img_ids=torch.rand(20, 3) * 8, txt_ids=torch.zeros(7, 3),
    )  # fmt: skip
    return model, inputs, 3


def wan():
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, text_dim=16,
        ffn_dim=32, num_layers=2, rope_max_seq_len=32,
    )  # fmt: skip
    inputs = dict(
        hidden_states=torch.randn(2, 4, 2, 6, 6), timestep=torch.tensor([10, 500]),
        encoder_hidden_states=torch.randn(2, 7, 16),
    )  # fmt: skip
    return model, inputs, 4


def unet():
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, cross_attention_dim=16, attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), norm_num_groups=4,
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    inputs = dict(
        sample=torch.randn(2, 4, 8, 8), timestep=10, encoder_hidden_states=torch.randn(2, 7, 16),
        encoder_attention_mask=torch.tensor([[1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1]]),
    )  # fmt: skip
    return model, inputs, 8


# Each gives the model, its inputs, and the number of attention calls in a forward pass.
DENOISERS = {"flux": flux, "wan": wan, "unet": unet}
