"""Tensor parallelism for SmolLM2 in plain torch, on one to three ranks.

torchrun --standalone --nproc_per_node=2 examples/by_hand.py "What is the capital of France?"
"""

import json
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

MODEL, MAX_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24

# 1. Pick this rank's device, and then join the others. torchrun has set the variables that say where they are.
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

with open(hf_hub_download(MODEL, "config.json")) as file:
    config = json.load(file)
heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
head_dim = config["hidden_size"] // heads
if ranks > kv_heads:
    sys.exit(f"This script gives each rank whole KV heads, and the model has {kv_heads}.")


# 2. Decide what this rank owns. Three KV heads on two ranks are one and two, each with its query heads.
def own(units, width=1):
    return slice(units * rank // ranks * width, units * (rank + 1) // ranks * width)


EVERYTHING, MLP = slice(None), own(config["intermediate_size"])
KV, QUERIES = own(kv_heads, head_dim), own(kv_heads, heads // kv_heads * head_dim)
# A weight is [outputs, inputs]. A block's first layers are cut by output, and its last by input.
CUTS = {
    "q_proj": (QUERIES, EVERYTHING),
    "k_proj": (KV, EVERYTHING),
    "v_proj": (KV, EVERYTHING),
    "o_proj": (EVERYTHING, QUERIES),
    "gate_proj": (MLP, EVERYTHING),
    "up_proj": (MLP, EVERYTHING),
    "down_proj": (EVERYTHING, MLP),
}

# 3. Read those slices and no more. The norms and the embedding stay whole.
weights = {}
with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as file:
    for key in file.keys():  # noqa: SIM118 (it is no dict)
        name = key.removeprefix("model.").removesuffix(".weight")
        cut = CUTS.get(name.split(".")[-1], EVERYTHING)
        weights[name] = file.get_slice(key)[cut].to(device, torch.float32)
print(f"rank {rank} holds {sum(weight.nbytes for weight in weights.values()) / 2**20:.0f} MiB\n", end="", flush=True)


# 4. Run the usual forward pass on the slices. Each block gives a partial sum, and one all-reduce completes it.
def all_reduce(partial_sum):
    dist.all_reduce(partial_sum)
    return partial_sum


def norm(x, name):
    return F.rms_norm(x, x.shape[-1:], weights[name], config["rms_norm_eps"])


def rotate(x, positions):
    angles = positions[:, None] / config["rope_theta"] ** (torch.arange(0, head_dim, 2, device=device) / head_dim)
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()), -1)


def attention(x, name, positions, cache):
    projected = (F.linear(x, weights[f"{name}.{letter}_proj"]) for letter in "qkv")
    q, k, v = (part.unflatten(1, (-1, head_dim)).transpose(0, 1) for part in projected)  # [own heads, tokens, dim]
    q, k = rotate(q, positions), rotate(k, positions)
    if name in cache:  # it holds only this rank's heads
        k, v = torch.cat((cache[name][0], k), dim=1), torch.cat((cache[name][1], v), dim=1)
    cache[name] = k, v
    out = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=len(x) > 1, enable_gqa=True)[0]
    return all_reduce(F.linear(out.transpose(0, 1).flatten(1), weights[f"{name}.o_proj"]))


def mlp(x, name):
    gate, up = F.linear(x, weights[f"{name}.gate_proj"]), F.linear(x, weights[f"{name}.up_proj"])
    return all_reduce(F.linear(F.silu(gate) * up, weights[f"{name}.down_proj"]))


def forward(token_ids, start, cache):
    x = weights["embed_tokens"][token_ids]
    positions = torch.arange(start, start + len(x), device=device)
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn", positions, cache)
        x = x + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return F.linear(norm(x[-1], "norm"), weights["embed_tokens"])  # the head is tied to the embedding


# 5. Rank 0 picks each token and tells the others. Ranks that each drew a sample would part ways.
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
prompt = tokenizer.encode(f"<|im_start|>user\n{sys.argv[1]}<|im_end|>\n<|im_start|>assistant\n").ids
token_ids, start, cache, answer = torch.tensor(prompt, device=device), 0, {}, []
while len(answer) < MAX_TOKENS and config["eos_token_id"] not in answer:
    logits = forward(token_ids, start, cache)
    start += len(token_ids)
    token_ids = logits.argmax()[None]
    dist.broadcast(token_ids, src=0)
    answer.append(int(token_ids))
if rank == 0:
    print(tokenizer.decode(answer))
dist.destroy_process_group()
