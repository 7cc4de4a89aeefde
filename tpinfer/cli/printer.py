"""What rank 0 prints of an answer: its text as it comes, or its JSON at the end."""

import json
import sys
from typing import TextIO

from tpinfer import log
from tpinfer.engine.results import Delta, Result


class Printer:
    def __init__(self, out: TextIO, as_json: bool) -> None:
        self.out, self.as_json, self.in_reasoning = out, as_json, False

    def show(self, delta: Delta) -> None:
        if delta.reasoning and not self.as_json:
            if not self.in_reasoning:
                log.note("Reasoning:")
            self.in_reasoning = True
            print(delta.reasoning, end="", file=sys.stderr, flush=True)
        if self.in_reasoning and (delta.text or delta.result):
            self.in_reasoning = False
            print("\n", file=sys.stderr, flush=True)
        if not self.as_json:
            print(delta.text, end="\n" if delta.result else "", file=self.out, flush=True)
        elif delta.result:
            print(json.dumps(delta.result.to_dict(), ensure_ascii=False), file=self.out, flush=True)
        if delta.result and delta.result.finish_reason == "length":
            _note_cut_off(delta.result)


def _note_cut_off(result: Result) -> None:
    what = "reasoning was cut off, before any answer," if result.reasoning and not result.text else "answer was cut off"
    count = log.plural(len(result.token_ids), "token")
    log.note(f"The {what} at {count}. Raise --max-tokens for more, if the context has room.")


def speed_text(result: Result) -> str:
    count, seconds = len(result.token_ids), result.seconds
    cached = f", {result.cached_tokens:,} of them cached," if result.cached_tokens else ""
    prefill_rate = (result.prompt_tokens - result.cached_tokens) / seconds["first_token"]
    decode_rate = f" at {(count - 1) / seconds['decode']:.1f} tokens/s" if count > 1 else ""
    return (
        f"Prompt {log.plural(result.prompt_tokens, 'token')}{cached} in {seconds['first_token']:.1f} s "
        f"({prefill_rate:.0f} tokens/s). Answer {log.plural(count, 'token')}{decode_rate}."
    )
