"""Tiny configurations of the causal language models in the installed transformers.

Each is the model's default configuration with its sizes shrunk, and with one layer of every kind that it has. Heads,
experts, inner features and the vocabulary are counted so that two ranks get unequal shares.
"""

import re

from huggingface_hub.errors import StrictDataclassClassValidationError
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD, EXPERTS = 67, 48, 6, 3, 8, 5

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "num_layers", "depth", "num_blocks")
_SIZES = {  # the first pattern that matches a setting's name gives its value
    r"(unpadded_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base": VOCABULARY,
    r"(backbone_|out_|downsample_)?hidden_size|n_embd|d_model|ple_embed_dim|adapter_(in_dim|out_dim|input_size)": WIDTH,
    r"(output|nemo_conv|ext_pw_out|depthwise_separable_out)_channels?|mlp_dim": WIDTH,
    r"(swa_)?num_attention_heads(_per_layer)?|n_head|num_heads|linear_num(_value)?_heads": HEADS,
    r"index(er)?_n(um)?_heads": HEADS,
    r"(swa_)?num_(global_)?key_value_heads|linear_num_key_heads": KEY_HEADS,
    r"qk_head_dim|index(er)?_head_dim": 2 * HEAD,
    r"mamba_(n|num)_heads": 2 * WIDTH // HEAD,
    r"mamba_d_ssm": 2 * WIDTH,
    r".*head_dim|mamba_d_head|mamba_d_state|ssm_state_size|query_pre_attn_scalar|d_rel|indexer_budget": HEAD,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|zero_expert_num|indexer_compress_ratio": 2,
    r"(moe_)?num(_local)?_experts|n_routed_experts": EXPERTS,
    r"n_groups?|topk_group|num_expert_group|n_shared_experts|indexer_kv_heads": 1,
    r".*intermediate_size.*|.*ffn_hidden_size": 21,
    r".*_rank|hc_lowrank|hidden_size_per_layer_input|router_hidden_size|rel_extent": 12,
    r"sliding_window(_size)?|(attention_|mamba_)?chunk_size|block_size|rotary_dim|index_topk|block_multiple_of": 4,
    r"(original_)?max_position_embeddings|n_positions|model_max_length|keep_window_size": 64,
}
_OFTEN_UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts|indexer_.*"
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_SETTINGS = {  # what a configuration needs besides, to be valid or to have every kind of layer
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "diffllama": {"num_key_value_heads": 2},
    "dory": {"num_hidden_layers": 4, "n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"layer_types": None},
    "dots3_note_text": {"head_dim": 2 * HEAD},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 21},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "mlp_only_layers": [0], "index_layers": [1], "kv_source_layers": [0, 1]}
    | {"layer_types": ["sliding_attention", "indexed_attention"], "num_hidden_layers": 2, "index_compression": 2}
    | {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "zaya": {"num_experts_per_tok": 1},
}


def model_types():
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def declares_a_plan(kind):
    text = CONFIG_MAPPING[kind].sub_configs.get("text_config", CONFIG_MAPPING[kind])
    if not issubclass(text, PreTrainedConfig):  # any model can be its text model
        try:
            text = CONFIG_MAPPING[kind]().get_text_config()
        except StrictDataclassClassValidationError:  # so it is listed among those that cannot be built
            return True
    return bool(text.base_model_tp_plan or text.base_model_ep_plan)


def tiny_config(kind, **settings):
    default = CONFIG_MAPPING[kind]()
    return type(default)(**_shrunk(default) | settings)


def _shrunk(config):
    """The settings in which the tiny configuration differs."""
    default = config.to_dict()
    settings = _resized(default)
    for name in (name for name in config.sub_configs if default.get(name)):
        inner = getattr(config, name)
        settings[name] = {"model_type": inner.model_type, **_shrunk(inner)}
    for name, value in default.items():
        if value is not None and name.endswith(("token_id", "token_index")):
            settings[name] = 0 if name == "pad_token_id" else 1
    return settings | _fewer_layers(default) | _SETTINGS.get(config.model_type, {})


def _resized(default):
    settings = {}
    for name, value in default.items():
        if (type(value) is int and value > 0) or (value is None and re.fullmatch(_OFTEN_UNSET, name)):
            sizes = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)]
            settings |= {name: sizes[0]} if sizes else {}
    if "kv_lora_rank" in default:  # latent attention has a key for each query
        settings["num_key_value_heads"] = HEADS
    return settings


def _fewer_layers(default):
    count = next((name for name in _LAYER_COUNTS if name in default), None)
    if count is None:
        return {}
    lists = {name: x for name, x in default.items() if isinstance(x, list) and len(x) == default[count]}
    lists = {name: x for name, x in lists.items() if len(set(map(str, x))) < max(len(x), 2)}
    first_of_kind = {}
    for layer in range(default[count]):
        first_of_kind.setdefault(str([x[layer] for x in lists.values()]), layer)
    kept = list(first_of_kind.values())[:4]
    kept *= 2 if len(kept) == 1 else 1
    settings = {count: len(kept)} | {
        name: 1 for name in ("first_k_dense_replace", "num_dense_layers") if name in default
    }
    for name, values in lists.items():
        settings[name] = [_resized({name: values[layer]}).get(name, values[layer]) for layer in kept]
    if own := {int(layer): each for layer, each in default.get("per_layer_config", {}).items()}:
        kept_own = {new: own[old] for new, old in enumerate(kept) if old in own}
        settings["per_layer_config"] = {layer: each | _resized(each) for layer, each in kept_own.items()}
    return settings
