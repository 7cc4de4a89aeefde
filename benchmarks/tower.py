"""SmolVLM2's vision tower on one frame, against the matmul ceiling: python -m benchmarks.tower"""

import time
from statistics import median

import torch

from benchmarks.ceilings import ceilings
from benchmarks.common import SMOLVLM, table
from tpinfer import Engine

ROUNDS = 7

with Engine(SMOLVLM, dtype="bfloat16", max_num_seqs=1) as engine, torch.inference_mode():
    model, rates, limits = engine.runner.model, [], []
    vision = model.config.vision_config
    patches, width = (vision.image_size // vision.patch_size) ** 2, vision.hidden_size
    weights = 4 * width**2 + 2 * width * vision.intermediate_size
    operations = vision.num_hidden_layers * patches * (2 * weights + 4 * patches * width)
    pixels = torch.randn(1, 1, 3, vision.image_size, vision.image_size).to(model.device, model.dtype)
    for _ in range(ROUNDS):
        limits.append(ceilings(model.device.type)[1])
        started = time.perf_counter()
        model.model.get_image_features(pixels).pooler_output[0].sum().item()
        rates.append(operations / (time.perf_counter() - started))
share = median(rate / limit for rate, limit in zip(rates, limits))
table(["GFLOP/s", "ceiling", "share"], [[f"{median(rates) / 1e9:.0f}", f"{median(limits) / 1e9:.0f}", f"{share:.0%}"]])
