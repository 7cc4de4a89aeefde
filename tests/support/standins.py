"""Small checkpoints with released models' head counts, tensor names and processors, and random weights."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.initialization import no_init_weights

SPECIAL = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    *("<|video_pad|>", "<img>", "</img>", "<image>", "<video>", "<IMG_ATOM>", "<s>"),
    *("<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"),
]
IDS = {token: 256 + index for index, token in enumerate([*SPECIAL, "<think>", "</think>"])}
VOCABULARY = 293  # a prime, so that no rank count divides it


def template(image, video, opening=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{% if p.type == 'image' %}}{image}{{% elif p.type == 'video' %}}{video}"
        "{% else %}{{ p.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


QWEN_MEDIA = ("<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>")
PLAIN_TEMPLATE = template("<image>\n", "<video>\n")


def tokenizer(**named):
    """One token for each byte."""
    core = Tokenizer(
        models.BPE({byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    core.add_tokens(["<think>", "</think>"])
    return tf.TokenizersBackend(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", **named)


def text(heads, kv_heads, **more):
    return {
        "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2, "head_dim": 16,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32768,
        "pad_token_id": IDS["<|endoftext|>"], "bos_token_id": None, "eos_token_id": IDS["<|im_end|>"],
    } | more  # fmt: skip


def mrope(sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **more}}


def qwen(config_class, text_config, vision=None, tied=False):
    tower = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_heads": 2,
        "out_hidden_size": text_config["hidden_size"],
    }
    old = config_class is tf.Qwen2_5_VLConfig
    config = config_class(
        text_config=text_config | {"tie_word_embeddings": tied}, vision_config=tower | (vision or {}),
        tie_word_embeddings=tied, image_token_id=IDS["<|image_pad|>"], video_token_id=IDS["<|video_pad|>"],
        vision_start_token_id=IDS["<|vision_start|>"], vision_end_token_id=IDS["<|vision_end|>"],
    )  # fmt: skip
    patch = {"patch_size": config.vision_config.patch_size}
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 4096, "longest_edge": 2**24}, **patch)
    videos = (tf.Qwen2VLVideoProcessor if old else tf.Qwen3VLVideoProcessor)(
        size={"shortest_edge": 4096, "longest_edge": 600_000 if old else 25_165_824}, **patch
    )
    processor_class = tf.Qwen2_5_VLProcessor if old else tf.Qwen3VLProcessor
    return config, processor_class(images, tokenizer(), videos, chat_template=template(*QWEN_MEDIA))


DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 144}
HYBRID = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 32,
    "linear_num_key_heads": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 8,
    **mrope([2, 1, 1], partial_rotary_factor=0.25),
}  # fmt: skip
SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 14,
    "image_size": 56,
}
SQUARE = {"size": {"height": 56, "width": 56}}


def qwen3_vl_moe(vision=None, **more):
    return qwen(tf.Qwen3VLMoeConfig, text(32, 4, **EXPERTS, **mrope([4, 2, 2])) | more, DEEPSTACK | (vision or {}))


def qwen3_5_moe(**more):
    experts = {
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 48,
        "shared_expert_intermediate_size": 80,
    }
    return qwen(tf.Qwen3_5MoeConfig, text(16, 2, linear_num_value_heads=32, **HYBRID, **experts) | more)


def internvl():
    names = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<image>",
        "video_token": "<video>",
    }
    language = text(
        40, 8, model_type="qwen2", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    )
    config = tf.InternVLConfig(
        vision_config=SIGLIP,
        text_config=language,
        image_token_id=IDS["<image>"],
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    parts = (
        tf.GotOcr2ImageProcessor(**SQUARE),
        tokenizer(extra_special_tokens=names),
        tf.InternVLVideoProcessor(**SQUARE),
    )
    return config, tf.InternVLProcessor(*parts, image_seq_length=4, chat_template=PLAIN_TEMPLATE)


def llava_onevision():
    grids = {"image_grid_pinpoints": [[56, 56], [56, 112], [112, 56], [112, 112], [112, 168]]}
    config = tf.LlavaOnevisionConfig(
        vision_config=SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False},
        text_config=text(14, 2, model_type="qwen2", tie_word_embeddings=True), tie_word_embeddings=True,
        image_token_index=IDS["<image>"], video_token_index=IDS["<video>"], **grids,
    )  # fmt: skip
    parts = tf.LlavaOnevisionImageProcessor(**SQUARE, **grids), tokenizer(), tf.LlavaOnevisionVideoProcessor(**SQUARE)
    return config, tf.LlavaOnevisionProcessor(
        *parts, num_image_tokens=16, vision_feature_select_strategy="full", chat_template=PLAIN_TEMPLATE
    )


def ovis2():
    config = tf.Ovis2Config(
        vision_config=SIGLIP | {"vocab_size": 37, "hidden_stride": 2}, text_config=text(14, 2), hidden_size=64,
        vocab_size=VOCABULARY, image_token_id=IDS["<IMG_ATOM>"],
        visual_indicator_token_ids=[IDS[t] for t in SPECIAL[-5:]],
    )  # fmt: skip
    images = tf.Ovis2ImageProcessor(**SQUARE, crop_to_patches=True, max_patches=6)
    return config, tf.Ovis2Processor(images, tokenizer(), chat_template=PLAIN_TEMPLATE, image_seq_length=4)


def blip2():
    language = {
        "model_type": "opt",
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "word_embed_proj_dim": 128,
        "ffn_dim": 176,
    }
    language |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "eos_token_id": IDS["<|im_end|>"],
        "bos_token_id": IDS["<s>"],
    }
    former = {
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "encoder_hidden_size": 32,
    }
    config = tf.Blip2Config(
        vision_config=SIGLIP,
        qformer_config=former,
        text_config=language,
        num_query_tokens=6,
        image_token_index=IDS["<image>"],
    )
    return config, tf.Blip2Processor(
        tf.BlipImageProcessor(**SQUARE), tokenizer(bos_token="<s>", add_bos_token=True), num_query_tokens=6
    )


def llava():
    config = tf.LlavaConfig(
        vision_config=SIGLIP | {"model_type": "clip_vision_model"},
        text_config=text(8, 4, model_type="llama"),
        image_token_index=IDS["<image>"],
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=SQUARE["size"])
    settings = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, tf.LlavaProcessor(
        images, tokenizer(bos_token="<s>", add_bos_token=True), chat_template=PLAIN_TEMPLATE, **settings
    )


def gemma3():
    language = text(
        8, 4, sliding_window=24, layer_types=["sliding_attention", "full_attention"], query_pre_attn_scalar=16
    )
    config = tf.Gemma3Config(
        text_config=language, vision_config=SIGLIP, mm_tokens_per_image=4, image_token_index=IDS["<image>"]
    )
    names = {"boi_token": "<img>", "eoi_token": "</img>", "image_token": "<image>"}
    parts = tf.Gemma3ImageProcessor(**SQUARE), tokenizer(extra_special_tokens=names)
    return config, tf.Gemma3Processor(*parts, chat_template=template("<img>", ""), image_seq_length=4)


def causal(config_class, heads=8, kv_heads=4, **more):
    return config_class(**text(heads, kv_heads) | more), tokenizer(chat_template=PLAIN_TEMPLATE)


STANDINS = {
    "qwen3_vl_moe": qwen3_vl_moe,
    "qwen3_5_moe": qwen3_5_moe,
    # Deep enough for stages, and with one KV head whose query heads divide unevenly.
    "qwen3_vl_moe_deep": lambda: qwen3_vl_moe(
        num_hidden_layers=5, num_attention_heads=7, num_key_value_heads=1, num_experts=16, moe_intermediate_size=80
    ),
    "qwen3_vl": lambda: qwen(tf.Qwen3VLConfig, text(32, 8, **mrope([4, 2, 2])), DEEPSTACK, tied=True),
    "qwen3_5": lambda: qwen(tf.Qwen3_5Config, text(8, 2, linear_num_value_heads=16, **HYBRID), tied=True),
    "qwen2_5_vl": lambda: qwen(
        tf.Qwen2_5_VLConfig,
        text(16, 2, hidden_size=256, **mrope([2, 3, 3])),
        {"fullatt_block_indexes": [1], "window_size": 56, "tokens_per_second": 2},
    ),
    "internvl": internvl,
    "llava_onevision": llava_onevision,
    "ovis2": ovis2,
    "blip2": blip2,
    # No code was written for these.
    "llava": llava,
    "gemma3": gemma3,
    "gemma2": lambda: causal(
        tf.Gemma2Config,
        sliding_window=24,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=6.0,
        query_pre_attn_scalar=16,
    ),
    "mixtral": lambda: causal(tf.MixtralConfig, sliding_window=24, intermediate_size=48),
    "phi3": lambda: causal(tf.Phi3Config),
    "llama": lambda: causal(tf.LlamaConfig, attention_bias=True, mlp_bias=True),
    "cohere": lambda: causal(tf.CohereConfig),
    "qwen2_moe": lambda: causal(
        tf.Qwen2MoeConfig,
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=48,
        shared_expert_intermediate_size=80,
    ),
}


def auto_class(config):
    multimodal = type(config) in tf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return tf.AutoModelForImageTextToText if multimodal else tf.AutoModelForCausalLM


def randomise(parameters, seed=0):
    """Every layer keeps its input's scale, so that any misplaced value shows in the logits."""
    generator = None
    for name, parameter in parameters:
        generator = generator or torch.Generator(parameter.device).manual_seed(seed)
        data = parameter.data
        if data.ndim == 1:
            data.normal_(1.0 if name.endswith(("weight", "lambda_1", "lambda_2")) else 0.0, 0.2, generator=generator)
        else:
            inputs = data.shape[-1] if "experts" in name else data[0].numel()
            data.normal_(0, inputs**-0.5 * (2 if "head" in name else 1), generator=generator)
        if name.endswith("A_log"):
            data.sub_(3)  # slow decay, so that recurrent state matters across chunks


def write(folder, config, processor, dtype=torch.float32, seed=0):
    with no_init_weights():
        model = auto_class(config).from_config(config, dtype=dtype)
    model.tie_weights()
    randomise(model.named_parameters(), seed)
    model.generation_config = tf.GenerationConfig(eos_token_id=IDS["<|im_end|>"], pad_token_id=IDS["<|endoftext|>"])
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def edit_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, folder / "model.safetensors")


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def fused_transposed(tensors):
    """Experts as Qwen3-VL-MoE was released, from the layout that `save_pretrained` writes."""
    return {
        name: value.mT if name.endswith(("experts.gate_up_proj", "experts.down_proj")) else value
        for name, value in tensors.items()
    }
