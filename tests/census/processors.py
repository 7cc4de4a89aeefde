"""A processor for any type: its own classes, around a tokenizer with the tokens that it names."""

import functools
import inspect
import re
from typing import NamedTuple

import transformers as tf
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from tests.census.shrink import VOCABULARY
from tests.support import standins

NAMED_TOKEN = re.compile(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""")
WRITTEN_TOKEN = re.compile(r"""["']((?:<[^\s<>"'{}]+>|\[IMG\w*\]))["']""")
STANDARD_TOKENS = {"eos_token", "pad_token", "unk_token", "bos_token"}


class Fit(NamedTuple):
    """What it takes for a type's default config and its default processor to suit each other."""

    #: The type whose processor it has, if that is another.
    like: str | None = None
    #: Settings by their paths, from `config`, `vision` (its config), `processor` or `images` (the image processor).
    settings: dict = {}  # noqa: RUF012


CLIP = {"vision.image_size": 224, "processor.vision_feature_select_strategy": "default"}
CLIP |= {"processor.num_additional_image_tokens": 1}
ANY_RESOLUTION = CLIP | {f"{holder}.image_grid_pinpoints": [[224, 448], [448, 448]] for holder in ("config", "images")}
IDEFICS = {"vision.image_size": 364, "vision.patch_size": 14, "images.size": tf.image_utils.SizeDict(longest_edge=728)}
FITS = {
    "aria": Fit(settings={"vision.image_size": 490, "vision.patch_size": 14, "images.max_image_size": 490}),
    "deepseek_vl": Fit(settings={"vision.image_size": 384}),
    "deepseek_vl_hybrid": Fit(
        settings={"vision.image_size": 384, "config.high_res_vision_config.global_attn_indexes": [0]}
    ),
    "dots3_note": Fit(settings={"images.temporal_patch_size": 1}),
    "gemma4_unified": Fit(
        settings={"config.vision_config": tf.Gemma4UnifiedVisionConfig(mm_embed_dim=64, output_proj_dims=64)}
    ),
    "glm_ocr": Fit("glm46v"),
    "glmga": Fit("glm46v"),
    "idefics3": Fit(settings=IDEFICS),
    "janus": Fit(settings={"vision.projection_dim": 64}),
    "llava_next": Fit(settings=ANY_RESOLUTION),
    "llava_next_video": Fit(settings=ANY_RESOLUTION),
    "llava_onevision1_5": Fit(settings={"images.temporal_patch_size": 1}),
    "mistral_large4": Fit(settings={"processor.spatial_merge_size": 2}),
    "muse_glimmer": Fit(settings={"config.out_hidden_size": 512}),
    "muse_spark": Fit(settings={"config.out_hidden_size": 512}),
    "smolvlm": Fit(settings=IDEFICS),
    "vipllava": Fit(settings=CLIP | {"config.vision_feature_layers": [0, 1]}),
}


def for_config(name, config):
    """Return a processor, and make the config agree with it."""
    fit = FITS.get(name, Fit())
    processor = _default_processor(fit.like or name)
    vision = getattr(config, "vision_config", None)
    holders = {"config": config, "vision": vision, "processor": processor, "images": processor.image_processor}
    for path, value in fit.settings.items():
        holder, *inner, key = path.split(".")
        setattr(functools.reduce(getattr, inner, holders[holder]), key, value)
    for part in (processor, processor.image_processor):
        patch_size = getattr(part, "patch_size", "absent")
        if isinstance(getattr(vision, "patch_size", None), int) and patch_size != "absent" and name != "step3p7":
            part.patch_size = vision.patch_size
    _point_at_tokens(config, processor)
    processor.chat_template = standins.template(str(processor.image_token), "")
    return processor


def _default_processor(name):
    kind = getattr(tf, PROCESSOR_MAPPING_NAMES[name])
    source = inspect.getsource(inspect.getmodule(kind))
    named = {token: f"<|{token}|>" for token in sorted(set(NAMED_TOKEN.findall(source)) - STANDARD_TOKENS)}
    tokenizer = standins.tokenizer(extra_special_tokens=named, bos_token="<s>")
    tokenizer.add_tokens(sorted(set(WRITTEN_TOKEN.findall(source))), special_tokens=True)
    parts = {part: tokenizer if part == "tokenizer" else _default_part(name, part) for part in kind.get_attributes()}
    return kind(**parts)


def _default_part(name, part):
    if part.endswith("image_processor"):
        classes = IMAGE_PROCESSOR_MAPPING_NAMES[name]
        return getattr(tf, classes.get("torchvision") or classes["pil"])()
    if part == "video_processor":
        found = VIDEO_PROCESSOR_MAPPING_NAMES.get(name, "Qwen2VLVideoProcessor")
        return getattr(tf, found if isinstance(found, str) else found["torchvision"])()
    return getattr(tf, FEATURE_EXTRACTOR_MAPPING_NAMES.get(name, "WhisperFeatureExtractor"))()


def _point_at_tokens(config, processor):
    """Give the config the ids that the processor's tokenizer has. A token that the processor lacks is added."""
    tokenizer = processor.tokenizer
    for key, value in config.to_dict().items():
        name = key.rpartition("_")[0]
        if re.search("(?<!eos|pad|bos)_token_(id|index)$", key) and (value is not None or hasattr(processor, name)):
            token = str(getattr(processor, name, None) or f"<|{name}|>")
            tokenizer.add_tokens([token], special_tokens=True)
            setattr(config, key, tokenizer.convert_tokens_to_ids(token))
    assert len(tokenizer) <= VOCABULARY
