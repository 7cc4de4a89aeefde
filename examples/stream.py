"""The engine, on one model after another: torchrun --nproc_per_node=2 examples/stream.py clip.mp4 MODEL [MODEL ...]"""

import sys

import tpinfer

video, *models = sys.argv[1:]
messages = [{"role": "user", "content": [{"type": "video", "video": video}, {"type": "text", "text": "What happens?"}]}]

for model in models:
    with tpinfer.Engine(model) as engine:  # leaving the block frees the weights
        for delta in engine.stream(messages, max_tokens=64, temperature=0):
            if engine.rank == 0:
                print(delta.text, end="\n" if delta.result else "", flush=True)
