"""Every causal architecture that transformers has, built tiny and with random weights."""

import dataclasses

import tiny_models
import torch
import transformers
from transformers.models.auto import modeling_auto

WORDS = tiny_models.tokenizer()
VISION = ["mistral3", "qwen3_vl", "qwen2_5_vl", "llava", "lfm2_vl", "mllama"]
# These need another package, are only part of a model, or have sizes that we have not worked out.
_NOT_BUILT = """blt cohere_compass_text dots3_note dots3_note_text emu3 gemma3n
    gemma4_assistant gemma4_unified_assistant kolibri1_1 musicgen musicgen_melody qwen4_exp
    qwen4_exp_text""".split()
KINDS = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VISION} - {*_NOT_BUILT})
MOST_PARAMETERS = 20_000_000

_SIZES = {
    len(WORDS): "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: """hidden_size d_model n_embd n_embed embed_dim emb_dim word_embed_proj_dim embedding_size
        out_hidden_size lru_width attention_hidden_size embedding_dim""",
    32: """intermediate_size ffn_dim d_ff n_inner dff ffn_hidden_size moe_intermediate_size
        shared_expert_intermediate_size shared_intermediate_size decoder_ffn_dim encoder_ffn_dim
        intermediate_size_mlp expert_ffn_hidden_size moe_shared_expert_intermediate_size
        dense_intermediate_size mamba_d_head mamba_head_dim mamba_headdim""",
    16: """head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels linear_key_head_dim
        linear_value_head_dim global_head_dim index_head_dim hidden_size_per_layer_input qk_head_dim
        linear_head_dim o_lora_rank swa_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size
        attention_window_size window_size chunk_size mamba_chunk_size mamba_d_state state_size
        ssm_state_size laurel_rank sliding_window_size""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads mamba_n_heads
        mamba_num_heads n_mamba_heads index_n_heads""",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts depth",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "pad_token_id bos_token_id num_kv_shared_layers",
    0.2: "initializer_range init_std",
}
_USUAL = {name: size for size, names in _SIZES.items() for name in names.split()}
_USUAL["eos_token_id"] = WORDS.eos_token_id
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_HYBRID = ["linear_attention", "full_attention"] * 2
_OWN = {
    "bailing_hybrid": {"layer_types": _HYBRID},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx.attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _HYBRID},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen2_5_vl.text_config": {"rope_parameters": _MROPE},
    "zamba": {
        "num_hidden_layers": 8,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 128,
    },
    "moshi": {"sliding_window": 256},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "inkling2_text": {"unpadded_vocab_size": len(WORDS)},
    "inkling2_loop_text": {"unpadded_vocab_size": len(WORDS)},
}


def tiny_config(cls, kind, **settings):
    fields = {field.name for field in dataclasses.fields(cls)}
    sizes = {name: size for name, size in _USUAL.items() if name in fields}
    if "qk_rope_head_dim" in fields:
        sizes.pop("head_dim", None)
    sizes |= {"is_decoder": True} if "is_decoder" in fields else {}
    for name in cls.sub_configs:
        if (usual := getattr(cls(), name)) is not None:
            sizes[name] = tiny_config(type(usual), f"{kind}.{name}").to_dict()
    return cls(**sizes | _OWN.get(kind, {}) | settings)


def build(folder, kind, **settings):
    """Save a model of this kind in the folder, and return it."""
    config = tiny_config(transformers.CONFIG_MAPPING[kind], kind, **settings)
    auto = transformers.AutoModelForImageTextToText if kind in VISION else None
    auto = auto or transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    assert size <= MOST_PARAMETERS, f"{size:,} parameters"
    torch.manual_seed(0)
    network = auto.from_config(config).float().eval()
    network.save_pretrained(folder)
    WORDS.save_pretrained(folder)
    return network
