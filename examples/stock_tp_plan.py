"""What each rank holds under Transformers' own tensor parallelism.

torchrun --standalone --nproc_per_node=2 examples/stock_tp_plan.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import os
import sys
from collections import Counter

import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

PARTS = {"vis": "vision tower", "experts": "experts", "attn": "attention", "embed": "embedding", "lm_head": "head"}

name = sys.argv[1]
config = transformers.AutoConfig.from_pretrained(name)
has_vision = hasattr(config, "vision_config")
auto_class = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
distributed = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
model = auto_class.from_pretrained(name, distributed_config=distributed)  # this also joins the ranks

whole, held = Counter(), Counter()
for parameter_name, parameter in model.named_parameters():
    part = next((part for word, part in PARTS.items() if word in parameter_name), "the rest")
    own = parameter.to_local() if isinstance(parameter, DTensor) else parameter
    whole[part] += parameter.numel() * parameter.element_size()
    held[part] += own.numel() * own.element_size()

by_rank = [None] * dist.get_world_size()
dist.all_gather_object(by_rank, held)
if dist.get_rank() == 0:
    print(f"{'MiB':<14}{'whole':>9}", *(f"{f'rank {rank}':>9}" for rank in range(len(by_rank))))
    for part, size in whole.most_common():
        print(f"{part:<14}{size / 2**20:9.1f}", *(f"{own[part] / 2**20:9.1f}" for own in by_rank))
dist.destroy_process_group()
