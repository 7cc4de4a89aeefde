"""Whisper on one rank, and the memory that it takes there."""

import functools

import numpy as np
import torch
import transformers as tf

from tpinfer.errors import InputError, reading
from tpinfer.kernels.attention import without_cudnn
from tpinfer.log import MIB
from tpinfer.media.base import Line
from tpinfer.media.sound import RATE
from tpinfer.model.weights import hub
from tpinfer.options import ModelOptions

#: Turbo hears nearly as well as the largest Whisper, in half its memory. On a CPU its encoder is too slow.
GPU_MODEL = "openai/whisper-large-v3-turbo"
CPU_MODEL = "openai/whisper-small"
#: An estimate for the activations and the cache of 30 seconds.
WORKING_BYTES = 384 * MIB
#: Nobody speaks faster than this, so more tokens a second mean that the model is repeating itself.
MOST_TOKENS_A_SECOND = 14


@functools.cache
def find_model(name: str | None, cuda: bool) -> hub.ModelFiles:
    """Fetch the settings of --speech-model, or of the default."""
    if name in (None, "auto"):
        name = GPU_MODEL if cuda else CPU_MODEL
    files = hub.fetch_settings(str(name), ModelOptions())
    with reading(f"The config of {name}"):
        kind = tf.AutoConfig.from_pretrained(files.folder).model_type
    if kind != "whisper":
        raise InputError(f"--speech-model takes a Whisper model, and {name} is of type {kind}.", option="speech_model")
    return files


@functools.cache
def needed_bytes(name: str | None, cuda: bool) -> int:
    with torch.device("meta"):
        model = tf.WhisperForConditionalGeneration(tf.AutoConfig.from_pretrained(find_model(name, cuda).folder))
    return int(model.num_parameters()) * _dtype(cuda).itemsize + WORKING_BYTES


def _dtype(cuda: bool) -> torch.dtype:
    return torch.float16 if cuda else torch.float32


class Whisper:
    def __init__(self, files: hub.ModelFiles, device: torch.device) -> None:
        hub.fetch_weights(files)
        tf.utils.logging.disable_progress_bar()
        dtype = _dtype(device.type == "cuda")
        self.processor = tf.WhisperProcessor.from_pretrained(files.folder)
        self.model = tf.WhisperForConditionalGeneration.from_pretrained(files.folder, dtype=dtype).to(device)

    @torch.inference_mode()
    def hear(self, sound: np.ndarray) -> list[Line]:
        """Return the lines of one utterance, timed from its start."""
        seconds = len(sound) / RATE
        features = self.processor.feature_extractor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        is_multilingual = getattr(self.model.generation_config, "is_multilingual", False)
        with without_cudnn():
            [token_ids] = self.model.generate(
                features.to(self.model.device, self.model.dtype),
                return_timestamps=True,
                force_unique_generate_call=True,
                max_new_tokens=int(MOST_TOKENS_A_SECOND * seconds) + 16,
                **{"task": "transcribe"} if is_multilingual else {},
            ).tolist()
        return self._lines(token_ids, seconds)

    def _lines(self, token_ids: list[int], seconds: float) -> list[Line]:
        """Whisper writes a time, in steps of 20 ms, before and after each line. The last one may be missing."""
        tokenizer = self.processor.tokenizer
        first_time = self.model.generation_config.no_timestamps_token_id + 1
        lines: list[Line] = []
        start = 0.0
        words: list[int] = []
        for token_id in [*token_ids, first_time + round(seconds * 50)]:
            if token_id < first_time:
                words.append(token_id)
                continue
            time = min((token_id - first_time) / 50, seconds)
            text = tokenizer.decode(words, skip_special_tokens=True).strip()
            if any(map(str.isalnum, text)):
                lines.append(Line(start if lines else 0.0, max(time, start), text))
            start = time
            words = []
        return lines
