"""Writes a float checkpoint again in the released quantised layouts, and again as the floats that those stand for."""

import re
import shutil

import torch
import torch.nn.functional as F

from tests.support.standins import edit_json, edit_tensors

BLOCK = 128
LINEAR = re.compile(r"layers.*(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")


def fp8(name, value, scale_dtype):
    rows, columns = value.shape[-2:]
    blocks = (
        F.pad(value.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
        .unflatten(-1, (-1, BLOCK))
        .unflatten(-3, (-1, BLOCK))
    )
    # Unlike scales, so that taking a neighbour's shows.
    scales = blocks.abs().amax((-1, -3)) / 448
    scales = (scales * (1.05 + 3 * torch.rand(scales.shape, generator=torch.Generator().manual_seed(rows)))).to(
        scale_dtype
    )
    spread = scales.float().repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)[..., :rows, :columns]
    packed = (value / spread).to(torch.float8_e4m3fn)
    return {name: packed, f"{name}_scale_inv": scales}, packed.float() * spread


def gptq(name, value, zero):
    rows, columns = value.shape
    scales = (value.float().view(rows, -1, BLOCK).abs().amax(-1) / 7).half()
    spread = scales.float().repeat_interleave(BLOCK, -1)
    levels = (value / spread).round().clamp(-8, 7)
    words = ((levels.long() + 8).view(rows, -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
    zeros = torch.full((columns // BLOCK, rows // 8), zero * 0x11111111).int()
    stem = name.removesuffix("weight")
    parts = {"qweight": words.T, "scales": scales.T, "qzeros": zeros, "g_idx": torch.arange(columns).int() // BLOCK}
    return {stem + key: part for key, part in parts.items()}, levels * spread


def quantise(source, packed_folder, float_folder, form):
    """`form` is fp8, gptq7 or gptq8. Experts keep the source's layout, so GPTQ needs them one by one."""
    floats = {}

    def pack(tensors):
        packed = {}
        for name, value in tensors.items():
            parts = {name: value}
            if form == "fp8" and LINEAR.search(name):
                parts, value = fp8(
                    name, value, torch.float32 if "experts.gate_up_proj" in "".join(tensors) else torch.bfloat16
                )
            elif form != "fp8" and ".experts." in name:
                parts, value = gptq(name, value, int(form[-1]))
            packed |= parts
            if float_folder:
                floats[name] = value
        return packed

    edit_tensors(shutil.copytree(source, packed_folder), pack)
    if float_folder:
        edit_tensors(shutil.copytree(source, float_folder), lambda _: floats)
    if form == "fp8":
        settings = {
            "quant_method": "fp8",
            "weight_block_size": [BLOCK, BLOCK],
            "ignored_layers": ["lm_head", "in_proj_a", "in_proj_b", "shared_expert_gate"],
        }
    else:
        settings = {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": BLOCK,
            "sym": True,
            "desc_act": False,
            "dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}},
        }
    edit_json(packed_folder / "config.json", quantization_config=settings)
