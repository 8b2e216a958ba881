"""GGUF files with random weights. Each asks for a BOS token, and its template writes none."""

import gguf
import numpy as np

LONG_ROPE = gguf.RopeScalingType.LONGROPE
_WIDTH, _LAYERS = 64, 6


def _shapes(names, *shape):
    return {name if "." in name else f"{name}.weight": shape for name in names.split()}


_FEED_FORWARD = _shapes("ffn_gate ffn_up ffn_down", 64, 64) | _shapes("attn_norm ffn_norm", 64)
_ATTENTION = _FEED_FORWARD | _shapes("attn_q attn_k attn_v attn_output", 64, 64)
_NORMED_ATTENTION = _ATTENTION | _shapes("attn_q_norm attn_k_norm", 32)
_CONVOLUTION = _FEED_FORWARD | {
    "shortconv.conv.weight": (64, 3),
    "shortconv.in_proj.weight": (192, 64),
    "shortconv.out_proj.weight": (64, 64),
}
_MAMBA = {
    "attn_norm.weight": (64,), "ssm_in.weight": (256, 64), "ssm_conv1d.weight": (128, 4),
    "ssm_conv1d.bias": (128,), "ssm_x.weight": (36, 128), "ssm_dt.weight": (128, 4),
    "ssm_dt.bias": (128,), "ssm_a": (128, 16), "ssm_d": (128,), "ssm_out.weight": (64, 128),
}  # fmt: skip
# The kinds of layer, which alternate, and the architecture's own metadata.
_ARCHITECTURES = {
    "llama": ([_ATTENTION], {}),
    "gemma3": (
        [_NORMED_ATTENTION | _shapes("post_attention_norm post_ffw_norm", 64)],
        {"sliding_window": 32},
    ),
    "lfm2": (
        [_CONVOLUTION, _NORMED_ATTENTION],
        {"shortconv_l_cache": 3, "head_count_kv": [0, 2] * 3},
    ),
    "mamba": (
        [_MAMBA],
        {"ssm_conv_kernel": 4, "ssm_inner_size": 128, "ssm_state_size": 16}
        | {"ssm_time_step_rank": 4, "head_count": 0, "head_count_kv": 0},
    ),
}


def write(path, architecture, control=(), **facts):
    """`control` are more special tokens, and `facts` are named as `GGUFWriter.add_*` is."""
    writer, kinds = gguf.GGUFWriter(str(path), architecture), gguf.TokenType
    types = {"<unk>": kinds.UNKNOWN, "<bos>": kinds.CONTROL, "<eos>": kinds.CONTROL}
    types |= {f"<0x{n:02X}>": kinds.BYTE for n in range(256)} | {"\u2581": kinds.NORMAL}
    types |= dict.fromkeys(control, kinds.CONTROL)
    usual = {
        "context_length": 4096, "embedding_length": _WIDTH, "block_count": _LAYERS,
        "feed_forward_length": _WIDTH, "head_count": 2, "head_count_kv": 2, "key_length": 32,
        "value_length": 32, "layer_norm_rms_eps": 1e-6, "tokenizer_model": "llama",
        "token_list": list(types), "token_scores": [0.0] * len(types),
        "token_types": list(types.values()), "unk_token_id": 0, "bos_token_id": 1,
        "eos_token_id": 2, "add_bos_token": True, "add_space_prefix": False,
        "chat_template": "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}model:",
    }  # fmt: skip
    layers, own = _ARCHITECTURES[architecture]
    for name, value in (usual | own | facts).items():
        getattr(writer, f"add_{name}")(value)
    shapes = _shapes("token_embd output", len(types), _WIDTH)
    shapes |= _shapes("token_embd_norm" if architecture == "lfm2" else "output_norm", _WIDTH)
    for n in range(_LAYERS):
        shapes |= {f"blk.{n}.{name}": shape for name, shape in layers[n % len(layers)].items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal(0, 0.12, shape) if len(shape) == 2 else np.ones(shape)
        writer.add_tensor(name, np.float32(-abs(values) if name.endswith("ssm_a") else values))
    if facts.get("rope_scaling_type") == LONG_ROPE:
        writer.add_tensor("rope_factors_short.weight", np.ones(16, np.float32))
        writer.add_tensor("rope_factors_long.weight", np.full(16, 4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def reciting(path, words, start, reply, special):
    """A GPT-2 with a transformers tokenizer, which writes `reply` from the position `start` on."""
    writer, kinds, size = gguf.GGUFWriter(str(path), "gpt2"), gguf.TokenType, len(words)
    width = -(-(len(reply) + 1) // 32) * 32
    names, added = words.convert_ids_to_tokens(range(size)), words.added_tokens_decoder
    types = [
        kinds.CONTROL if name in special else kinds.USER_DEFINED if n in added else kinds.NORMAL
        for n, name in enumerate(names)
    ]
    facts = {
        "context_length": 4096, "embedding_length": width, "block_count": 1,
        "feed_forward_length": 32, "head_count": 1, "layer_norm_eps": 1e-5,
        "tokenizer_model": "gpt2", "tokenizer_pre": "qwen2", "token_list": names,
        "token_types": types, "token_merges": ["\u010a \u010a"], "add_bos_token": False,
        "bos_token_id": words.eos_token_id, "eos_token_id": words.eos_token_id,
        "chat_template": words.chat_template.replace("bos_token", "''"),
    }  # fmt: skip
    for name, value in facts.items():
        getattr(writer, f"add_{name}")(value)
    layers = {"attn_qkv": (3 * width, width), "attn_output": (width, width)}
    layers |= {
        "ffn_up": (32, width),
        "ffn_down": (width, 32),
        "attn_norm": (width,),
        "ffn_norm": (width,),
    }
    tensors = {f"blk.0.{name}.weight": np.zeros(shape) for name, shape in layers.items()}
    tensors |= {f"blk.0.{name}.bias": np.zeros(shape[0]) for name, shape in layers.items()}
    positions, output = np.zeros((4096, width)), np.zeros((size, width))
    positions[start - 1 + len(reply) :, len(reply)] = output[words.eos_token_id, len(reply)] = 4
    for step, token in enumerate(reply):
        positions[start - 1 + step, step] = output[token, step] = 4
    tensors |= {"token_embd.weight": np.zeros((size, width)), "position_embd.weight": positions}
    tensors |= {"output_norm.weight": np.ones(width), "output_norm.bias": np.zeros(width)}
    for name, values in (tensors | {"output.weight": output}).items():
        writer.add_tensor(name, np.float32(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
