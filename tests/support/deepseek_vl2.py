"""A small checkpoint laid out as DeepSeek-VL2-tiny is, and what vLLM answers with it.

To write the answers again, run this file from the repository's root with a Python that has vLLM and timm:

    python -m tests.support.deepseek_vl2
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ANSWERS = Path(__file__).with_suffix(".json")
TILE, PATCH, TOWER, HIDDEN, EXPERTS, VOCABULARY = 384, 14, 32, 128, 6, 293
CANVASES = [[384, 384], [384, 768], [768, 384], [768, 768], [1152, 384], [768, 1152]]
#: The sizes of each question's pictures: no tiling, tiles in both directions, and too many to be tiled.
QUESTIONS = {"none": [], "small": [(200, 90)], "two": [(700, 1000), (1100, 300)], "three": [(800, 500)] * 3}
TOKENS = 6


def config():
    text = {
        "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "use_mla": False,
        "hidden_size": HIDDEN, "intermediate_size": 176, "moe_intermediate_size": 64, "vocab_size": VOCABULARY,
        "num_hidden_layers": 2, "first_k_dense_replace": 1, "num_attention_heads": 4, "num_key_value_heads": 4,
        "n_routed_experts": EXPERTS, "n_shared_experts": 2, "num_experts_per_tok": 2, "topk_method": "greedy",
        "n_group": 1, "topk_group": 1, "kv_lora_rank": None, "q_lora_rank": None, "qk_nope_head_dim": 0,
        "qk_rope_head_dim": 0, "v_head_dim": 0, "max_position_embeddings": 4096, "bos_token_id": 256,
        "eos_token_id": 257,
    }  # fmt: skip
    return {
        "model_type": "deepseek_vl_v2",
        "candidate_resolutions": CANVASES,
        "global_view_pos": "head",
        "tile_tag": "2D",
        "torch_dtype": "float32",
        "language_config": text,
        "projector_config": {"n_embed": HIDDEN, "input_dim": TOWER},
        "vision_config": {"layers": 2, "width": TOWER, "heads": 2, "mlp_ratio": 1.5, "patch_size": PATCH},
    }


def shapes():
    def layers(prefix, **sizes):
        for name, shape in sizes.items():
            yield f"{prefix}.{name.replace('__', '.')}.weight", shape
            yield f"{prefix}.{name.replace('__', '.')}.bias", shape[:1]

    def mlp(prefix, width):
        yield from ((f"{prefix}.{name}_proj.weight", (width, HIDDEN)) for name in ("gate", "up"))
        yield f"{prefix}.down_proj.weight", (HIDDEN, width)

    square, norm, feed = (TOWER, TOWER), (TOWER,), {"mlp__fc1": (48, TOWER), "mlp__fc2": (TOWER, 48)}
    yield from {"image_newline": (HIDDEN,), "view_seperator": (HIDDEN,)}.items()
    yield from {"vision.pos_embed": (1, (TILE // PATCH) ** 2, TOWER), "vision.attn_pool.latent": (1, 1, TOWER)}.items()
    yield from layers("vision", patch_embed__proj=(TOWER, 3, PATCH, PATCH), norm=norm)
    yield from layers("vision.attn_pool", q=square, kv=(2 * TOWER, TOWER), proj=square, norm=norm, **feed)
    yield from layers("projector.layers", **{"0": (HIDDEN, 4 * TOWER), "2": (HIDDEN, HIDDEN)})
    yield from ((f"language.{name}.weight", (VOCABULARY, HIDDEN)) for name in ("model.embed_tokens", "lm_head"))
    yield "language.model.norm.weight", (HIDDEN,)
    for index in range(2):
        attention = {"attn__qkv": (3 * TOWER, TOWER), "attn__proj": square}
        yield from layers(f"vision.blocks.{index}", norm1=norm, norm2=norm, **attention, **feed)
        layer = f"language.model.layers.{index}"
        yield from ((f"{layer}.self_attn.{letter}_proj.weight", (HIDDEN, HIDDEN)) for letter in "qkvo")
        yield from ((f"{layer}.{name}_layernorm.weight", (HIDDEN,)) for name in ("input", "post_attention"))
    yield from mlp("language.model.layers.0.mlp", 176)
    yield from mlp("language.model.layers.1.mlp.shared_experts", 128)
    yield "language.model.layers.1.mlp.gate.weight", (EXPERTS, HIDDEN)
    for expert in range(EXPERTS):
        yield from mlp(f"language.model.layers.1.mlp.experts.{expert}", 64)


def save(folder):
    """numpy's old generator, whose numbers never change."""
    random = np.random.RandomState(0)
    tensors = {name: random.randn(*shape) * (np.prod(shape[1:]) ** -0.5 * 1.5) for name, shape in shapes()}
    tensors["vision.pos_embed"] *= 100
    save_file({name: own.astype(np.float32) for name, own in tensors.items()}, folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<image>", "<|User|>", "<|Assistant|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "tokenizer_class": "TokenizersBackend"}
    processor = {"candidate_resolutions": CANVASES, "patch_size": PATCH, "downsample_ratio": 2}
    processor["processor_class"] = "DeepseekVLV2Processor"
    for name, content in {"config": config(), "tokenizer_config": named, "processor_config": processor}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def pictures(question):
    random = np.random.RandomState(1)
    blots = (Image.fromarray(random.randint(0, 256, (5, 7, 3), np.uint8)) for _ in QUESTIONS[question])
    return [blot.resize(size, Image.Resampling.NEAREST) for blot, size in zip(blots, QUESTIONS[question])]


def vllm_answers(folder):
    """vLLM's tower is always timm's full-size one. This is smaller, and has DeepSeek's own padding and activation."""
    import timm
    import vllm

    create = timm.create_model
    own = {"embed_dim": TOWER, "depth": 2, "num_heads": 2, "mlp_ratio": 1.5, "act_layer": "gelu_tanh"}
    timm.create_model = lambda name, **settings: create(
        name, **settings | own | {"dynamic_img_pad": False, "dynamic_img_size": False}
    )
    llm = vllm.LLM(
        str(folder),
        dtype="float32",
        enforce_eager=True,
        distributed_executor_backend="uni",
        limit_mm_per_prompt={"image": 3},
        hf_overrides={"architectures": ["DeepseekVLV2ForCausalLM"]},
    )
    sampling = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
    for question in QUESTIONS:
        images = pictures(question)
        text = "<s><|User|>: " + "<image>\n" * len(images) + "What is it?\n\n<|Assistant|>:"
        prompt = {"prompt": text, "multi_modal_data": {"image": images}} if images else text
        [result] = llm.generate(prompt, sampling)
        [answer] = result.outputs
        logprobs = [round(step[token].logprob, 5) for step, token in zip(answer.logprobs, answer.token_ids)]
        tokens = list(answer.token_ids)
        yield question, {"prompt_tokens": len(result.prompt_token_ids), "token_ids": tokens, "logprobs": logprobs}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f' "{name}": {json.dumps(answer)}' for name, answer in vllm_answers(save(Path(scratch)))]
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
