"""Makes any type's default config small, and keeps its kinds of layer."""

import copy
import re

import transformers as tf

VOCABULARY, HEADS, EXPERTS, WIDTH = 400, 4, 4, 96
DEPTHS = ("num_hidden_layers", "depth", "num_layers", "encoder_layers", "layers")
WIDTHS = re.compile(r"intermediate|ffn_dim|ffn_hidden|mlp_dim|d_ff")
EXPERT_COUNTS = re.compile(r"^(num|n|moe_num)_(routed_|local_)?experts$")
TOP_K = re.compile(r"experts_per_tok|^moe_k$|top_k_experts|moe_topk|moe_top_k")
SMALL = {
    **dict.fromkeys(("n_group", "topk_group"), 1),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), 12),
    **dict.fromkeys(("linear_num_key_heads", "index_n_heads"), 2),
    "linear_num_value_heads": 4,
    "hidden_size_per_layer_input": 8,
    "max_position_embeddings": 4096,
}


def shrink(config, changes):
    """`changes` are the text model's last."""
    values, text, token_ids = config.to_dict(), config.get_text_config(), {}
    _shrink(values, config, text, token_ids, changes)
    _follow_text(values, text.hidden_size, _text_values(values, config, text).get("hidden_size"))
    if "audio_token_offset" in values:  # codebooks that follow each other in the vocabulary
        values["vision_config"]["codebook_size"] = values["audio_config"]["codebook_size"] = 16
        values.update(image_token_offset=350, audio_token_offset=366)
    return type(config).from_dict(values)


def _text_values(values, config, text):
    return values if config is text else next(values[key] for key in config.sub_configs if getattr(config, key) is text)


def _follow_text(values, old_size, new_size):
    """Widths that are the text model's, and choices among a tower's layers."""
    for key, value in values.items():
        if isinstance(value, dict):
            _follow_text(value, old_size, new_size)
        elif key in ("out_hidden_size", "text_hidden_size") or (value == old_size and "out" in key):
            values[key] = new_size
        elif key in ("vision_feature_layer", "deepstack_visual_indexes") and isinstance(value, list):
            values[key] = [0]


def _shrink(values, config, text, token_ids, changes):
    for key, value in values.items():
        if isinstance(getattr(config, key, None) if isinstance(value, dict) else None, tf.PreTrainedConfig):
            _shrink(value, getattr(config, key), text, token_ids, changes)
        elif re.search(r"token_(id|index|ids)$", key):
            values[key] = _small_ids(value, token_ids)
        elif isinstance(value, bool) or not value:
            pass
        elif "vocab_size" in key:
            values[key] = VOCABULARY
        elif WIDTHS.search(key):
            values[key] = _each(value, WIDTH)
        elif EXPERT_COUNTS.search(key):
            values[key] = EXPERTS
        elif TOP_K.search(key):
            values[key] = min(value, 2)
        elif key in SMALL and config is text:
            values[key] = SMALL[key]
    if config is text:
        _shrink_text(values, text)
        values.update(copy.deepcopy(changes))
    else:
        _shrink_tower(values)


def _each(value, size):
    return [size] * len(value) if isinstance(value, list) else size if isinstance(value, int) else value


def _small_ids(value, token_ids):
    if isinstance(value, list):
        return [_small_ids(own, token_ids) for own in value]
    return token_ids.setdefault(value, 300 + len(token_ids)) if isinstance(value, int) and value >= 256 else value


def _shrink_text(values, text):
    """A head keeps its size, on which rotations depend."""
    heads = values.get("num_attention_heads")
    if heads:
        has_own_head_dim = "head_dim" in values or "kv_lora_rank" in values
        values["hidden_size"] = 64 if has_own_head_dim else HEADS * (values["hidden_size"] // heads)
        values["num_attention_heads"] = HEADS
        if kv_heads := values.get("num_key_value_heads"):
            values["num_key_value_heads"] = HEADS if kv_heads == heads else 2
        if "word_embed_proj_dim" in values:
            values["word_embed_proj_dim"] = values["hidden_size"]
    layers = text.num_hidden_layers
    by_layer = {key: own for key, own in values.items() if isinstance(own, list) and len(own) == layers}
    kinds = [[repr(own[index]) for key, own in by_layer.items() if "type" in key] for index in range(layers)]
    kept = sorted({0, min(1, layers - 1), layers - 1, *(kinds.index(kind) for kind in kinds)})
    values.update({key: [own[index] for index in kept] for key, own in by_layer.items()})
    values["num_hidden_layers"] = len(kept)
    if values.get("first_k_dense_replace"):
        values["first_k_dense_replace"] = 1
    if by_index := values.get("per_layer_config"):
        own = {int(index): settings for index, settings in by_index.items()}
        values["per_layer_config"] = {
            kept.index(index): _small_layer(settings) for index, settings in own.items() if index in kept
        }


def _small_layer(settings):
    heads = {key: HEADS for key in ("num_attention_heads", "num_key_value_heads") if settings.get(key, 0) > HEADS}
    return settings | heads | {key: size for key, size in SMALL.items() if settings.get(key)}


def _shrink_tower(values):
    """It only has to be built."""
    if {"text_hidden_size", "temporal_patch_size"} <= values.keys():  # its layers fold a patch, and grow with it
        values.update(patch_size=2, num_hidden_layers=4)
        return
    for key in DEPTHS:
        if isinstance(depth := values.get(key), int) and depth > 1:
            by_layer = {
                name: own for name, own in values.items() if isinstance(own, list | tuple) and len(own) == depth
            }
            values.update({name: own[:1] for name, own in by_layer.items()} | {key: 1})
    if values.get("per_layer_config"):
        values["per_layer_config"] = {}
    heads = values.get("num_attention_heads") or values.get("num_heads")
    if isinstance(heads, int) and isinstance(values.get("hidden_size"), int) and "head_dim" not in values:
        old, new = values["hidden_size"], min(values["hidden_size"], 8 * heads)
        values.update({key: new for key in ("hidden_size", "adapter_in_dim") if values.get(key) == old})
