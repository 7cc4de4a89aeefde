"""Qwen3-VL-30B-A3B and Qwen3.5-35B-A3B at their released widths, with fewer layers and random weights."""

import torch

from tests.support import standins

TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}


def qwen3_vl_30b(layers, vision_layers=27, vocabulary=151_936, **more):
    vision = TOWER | {
        "depth": vision_layers,
        "deepstack_visual_indexes": [8, 16, 24] if vision_layers == 27 else [0, 1, 2],
    }
    sizes = {"hidden_size": 2048, "head_dim": 128, "moe_intermediate_size": 768, "max_position_embeddings": 262_144}
    return standins.qwen3_vl_moe(
        vision, num_hidden_layers=layers, vocab_size=vocabulary, **sizes, **standins.mrope([24, 20, 20]), **more
    )


def qwen3_5_35b(layers, vocabulary=248_320, **more):
    return standins.qwen3_5_moe(
        num_hidden_layers=layers, layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        vocab_size=vocabulary, hidden_size=2048, head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128,
        moe_intermediate_size=512, shared_expert_intermediate_size=512,
        **standins.mrope([11, 11, 10], partial_rotary_factor=0.25), **more,
    )  # fmt: skip


def write(folder, config, processor):
    return standins.write(folder, config, processor, torch.bfloat16)
