"""The helper process of `grammar_trial.py`. For each line of JSON with a grammar, it writes a line with the verdict."""

import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

#: Half of the smallest stack that a thread of the main process has.
STACK_BYTES = 2**20


def answer_all(cpu_seconds: float) -> None:
    single_bytes = LLTokenizer("byte")  # what a grammar costs to compile depends little on the vocabulary
    for line in sys.stdin:
        grammar = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
        is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        if not is_error:
            LLMatcher(single_bytes, grammar, log_level=0).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps((messages[0], []) if is_error else (None, messages)), flush=True)


if __name__ == "__main__":
    memory_bytes = int(sys.argv[2]) * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=answer_all, args=(float(sys.argv[1]),)).start()
