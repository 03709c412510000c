"""Any transformers architecture at a tiny size, made by shrinking its default configuration."""

import dataclasses
import re

import torch
import transformers

VOCAB = 96
IMAGE_TOKEN = VOCAB - 1

# Each size, with the names that configurations give it.
_SIZES = {
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
    2: """num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers num_key_value_heads
        encoder_num_key_value_heads decoder_num_key_value_heads swa_num_key_value_heads num_experts_per_tok
        moe_topk moe_k top_k_experts linear_num_key_heads linear_num_value_heads index_n_heads
        num_conv_pos_embedding_groups""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads encoder_attention_heads
        decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts patch_size attention_chunk_size
        qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_d_state mamba_n_heads mamba_chunk_size index_topk
        num_conv_pos_embeddings swa_num_attention_heads""",
    5: "sliding_window sliding_window_size",
    8: """head_dim global_head_dim swa_head_dim d_kv v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim index_head_dim hidden_size_per_layer_input num_mel_bins""",
    16: "image_size",
    32: """hidden_size d_model n_embd embed_dim dim hidden_dim embedding_size intermediate_size ffn_dim d_ff
        encoder_ffn_dim decoder_ffn_dim ffn_hidden_size mlp_dim moe_intermediate_size intermediate_size_mlp
        shared_intermediate_size shared_expert_intermediate_size projection_dim projection_size
        out_hidden_size encoder_hidden_size cross_attention_hidden_size""",
    64: "max_position_embeddings n_positions",
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = dict(
    pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
    image_token_id=IMAGE_TOKEN, image_token_index=IMAGE_TOKEN,
)  # fmt: skip


def _shrunk(default, changes):
    """The arguments of a tiny configuration. In `changes`, a part's own changes are a dict."""
    arguments = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[name] = {"model_type": value.model_type, **_shrunk(value, changes.get(name, {}))}
        elif name in _SIZE_OF and (type(value) is int or type(field.default) is int):
            arguments[name] = _SIZE_OF[name]
        elif name in _TOKENS:
            arguments[name] = _TOKENS[name]
        elif re.search("_token_(id|index)$", name) and type(value) is int:
            arguments[name] = VOCAB - 2
        elif name == "layer_types" and value:  # Its first two types.
            arguments[name] = (list(dict.fromkeys(value)) * 2)[:2]
    if "kv_lora_rank" in arguments and "num_key_value_heads" in arguments:  # Latent attention has no groups.
        arguments["num_key_value_heads"] = arguments["num_attention_heads"]
        arguments.pop("head_dim", None)
    return arguments | {name: value for name, value in changes.items() if name not in default.sub_configs}


def config(kind, **changes):
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class(**_shrunk(config_class(), changes))


def build(auto_class, kind, implementation, **changes):
    """The same weights for every implementation, large enough that attention is far from uniform."""
    torch.manual_seed(0)
    model = auto_class.from_config(config(kind, **changes), attn_implementation=implementation)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                fan_in = parameter.shape[-1] if parameter.dim() < 4 else parameter[0].numel()
                parameter.normal_(std=max(fan_in, 1) ** -0.5)
            elif parameter.is_floating_point():  # A gate that starts at zero would hide its layer.
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()
