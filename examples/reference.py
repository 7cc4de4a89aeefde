"""Stock `generate` on a sharded model: torchrun --nproc_per_node=2 examples/reference.py MODEL [picture.png]"""

import os
import sys

from PIL import Image
from transformers import AutoProcessor

import tpinfer

name = sys.argv[1]
picture = Image.open(sys.argv[2]) if sys.argv[2:] else Image.new("RGB", (64, 64), "red")
model = tpinfer.load_model(name)  # joins the ranks, picks this rank's GPU, and reads only this rank's slices
rank = int(os.environ.get("RANK", 0))
print(f"rank {rank} holds {sum(weight.nbytes for weight in model.parameters()) / 2**20:.0f} MiB\n", end="", flush=True)
processor = AutoProcessor.from_pretrained(name)

content = [{"type": "image", "image": picture}, {"type": "text", "text": "Describe this image."}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
).to(model.device, model.dtype)

output = model.generate(**inputs, max_new_tokens=64)  # every rank calls it, with the same inputs
if rank == 0:
    print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
