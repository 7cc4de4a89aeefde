"""The main job as `benchmarks.gpu_check` runs it: once to compile the kernels, and once more to be timed."""

import json
import sys

import tpinfer
from tpinfer.options import RequestOptions
from tpinfer.planner.timing import model_sizes


def asking(work, system):
    content = [{"type": "video", "video": work["video"]}, {"type": "text", "text": work["prompts"][0]}]
    return [{"role": "system", "content": system}, {"role": "user", "content": content}]


def main(work):
    settings = {"max_tokens": work["tokens"], "ignore_eos": True, "temperature": 0}
    with tpinfer.Engine(work["model"], max_num_seqs=1, **work["options"]) as engine:
        # Another system message comes before the video, so the second run finds none of it in the cache.
        first, result = (engine.generate(asking(work, text), **settings) for text in ("One.", "Two."))
        case = engine._ranks.client.setup.empty_case(RequestOptions())
        if engine.rank:
            return
    sizes, hardware, cards = model_sizes(case.family.blueprint), case.target.hardware, case.target.ranks
    tokens = result.prompt_tokens
    patches = result.media[0]["tokens"] * case.family.config.vision_config.spatial_merge_size**2
    operations = 2 * tokens * (sizes.layer_parameters + tokens * sizes.attention_width)
    operations += 2 * patches * sizes.tower_parameters
    token_bytes = sizes.dense_bytes + sizes.picked * sizes.expert_bytes + tokens * sizes.cache_bytes
    rate = (len(result.token_ids) - 1) / result.seconds["decode"]
    found = {
        "load": first.seconds["load"],
        "prompt_tokens": tokens,
        "first_token": result.seconds["first_token"],
        "arithmetic_share": operations / result.seconds["first_token"] / (cards * hardware.operations_per_second),
        "tokens_per_second": rate,
        "bandwidth_share": rate * token_bytes / (cards * hardware.bytes_per_second),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
