"""Jobs for test ranks to run."""

import tpinfer

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}


def answer_all(cases):
    """For each (model, engine options, conversations): the results. One launch serves many cases."""
    answers = []
    for model, options, conversations in cases:
        with tpinfer.Engine(model, **{"dtype": "float32"} | options) as engine:
            answers.append([engine.generate(messages, **GREEDY).to_dict() for messages in conversations])
    return answers
