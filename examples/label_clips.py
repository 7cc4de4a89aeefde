"""Labels clips to a schema, and prints a line of JSON for each.

python examples/label_clips.py a.mp4 b.mp4
torchrun --nproc_per_node=8 examples/label_clips.py clips/*.mp4
"""

import json
import sys

import tpinfer

SCHEMA = {
    "type": "object",
    "properties": {
        "setting": {"enum": ["indoors", "outdoors", "animation"]},
        "has_people": {"type": "boolean"},
        "subject": {"type": "string", "maxLength": 40},
    },
    "required": ["setting", "has_people", "subject"],
    "additionalProperties": False,
}
# The schema is enforced, but the model sees only the prompt.
QUESTION = "Label this clip in JSON: its setting, whether it has people, and its subject in a few words."

paths = sys.argv[1:]
conversations = [[{"role": "user", "content": [{"type": "video", "video": path}, QUESTION]}] for path in paths]

with tpinfer.Engine() as engine:
    results = engine.generate_many(conversations, json_schema=SCHEMA, temperature=0, max_frames=8)
    for path, result in zip(paths, results):
        labels = json.loads(result.text) if result.finish_reason == "stop" else {"error": "cut off"}
        if engine.rank == 0:
            print(json.dumps({"clip": path, **labels}))
