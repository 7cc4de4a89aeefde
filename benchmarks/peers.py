"""One run of stock Transformers or vLLM, as a command of its own. It imports nothing of tpinfer's.

Takes the work as JSON, and prints a JSON line of times. `first_token` counts from the end of the load.
"""

import json
import sys
import time


class Clock:
    """A streamer for `generate` that notes when each token arrives. The first thing put is the prompt."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.time())

    def end(self):
        pass


def stock(work):
    import torch
    import transformers as tf
    from transformers.video_utils import load_video

    auto_class = tf.AutoModelForImageTextToText if work.get("video") else tf.AutoModelForCausalLM
    settings = {"experts_implementation": work["experts"]} if work.get("experts") else {}
    model = auto_class.from_pretrained(work["model"], dtype=work["dtype"], device_map=work["device"], **settings)
    processor = tf.AutoProcessor.from_pretrained(work["model"])
    loaded, clock = time.time(), Clock()
    chat = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    if work.get("video"):
        # Transformers reads a path with torchcodec alone, which needs FFmpeg's shared libraries.
        processor.video_processor.fetch_videos = lambda paths, sample_indices_fn: list(
            zip(*(load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths))
        )
        content = [{"type": "video", "path": work["video"]}, {"type": "text", "text": work["prompts"][0]}]
        inputs = processor.apply_chat_template([{"role": "user", "content": content}], **chat)
    else:
        inputs = processor.apply_chat_template(
            [[{"role": "user", "content": text}] for text in work["prompts"]], **chat
        )
    count = work["tokens"]
    with torch.inference_mode():
        model.generate(
            **inputs.to(model.device), max_new_tokens=count, min_new_tokens=count, do_sample=False, streamer=clock
        )
    return loaded, clock.times[1], clock.times[-1], inputs["input_ids"].shape[1]


def vllm(work):
    from vllm import LLM, SamplingParams

    llm = LLM(
        work["model"],
        dtype=work["dtype"],
        tensor_parallel_size=work["ranks"],
        max_model_len=1024,
        enforce_eager=work["device"] == "cpu",
    )
    loaded, engine, tokenizer, times = time.time(), llm.llm_engine, llm.get_tokenizer(), []
    for number, text in enumerate(work["prompts"]):
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
        )
        engine.add_request(
            str(number),
            {"prompt_token_ids": ids},
            SamplingParams(temperature=0, max_tokens=work["tokens"], ignore_eos=True),
        )
    while engine.has_unfinished_requests():
        if engine.step():
            times.append(time.time())
    return loaded, times[0], times[-1], len(ids)


if __name__ == "__main__":
    work = json.loads(sys.argv[1])
    loaded, first, last, prompt_tokens = {"stock": stock, "vllm": vllm}[work["peer"]](work)
    times = {"first_token": first - loaded, "decode": last - first}
    print(json.dumps({"seconds": times, "first_token_at": first, "prompt_tokens": prompt_tokens}))
