"""Granite's decode rate with and without drafts, when it copies and when it writes: python -m benchmarks.speculation"""

from statistics import median

from benchmarks.common import GRANITE, table
from benchmarks.speed import STORY
from tests.support.ranks import ROOT
from tpinfer import Engine

ROUNDS, TOKENS = 3, 128
PROMPTS = {
    "copying a licence": f"Repeat this text exactly, and say nothing else.\n\n{(ROOT / 'LICENSE').read_text()}",
    "going on with a story": f"Continue this story.\n\n{STORY}",
    "explaining": "Explain how tides work, and why there are two a day.",
}

rows = []
with Engine(GRANITE, max_num_seqs=1) as plain, Engine(GRANITE, max_num_seqs=1, speculate="ngram") as guessing:
    for name, prompt in PROMPTS.items():
        rounds = [
            [engine.generate(prompt, max_tokens=TOKENS, temperature=0) for engine in (plain, guessing)]
            for _ in range(ROUNDS)
        ]
        rates = [[(len(own.token_ids) - 1) / own.seconds["decode"] for own in pair] for pair in rounds]
        without, guessed = rounds[0]
        figures = [*(f"{median(own):.1f}" for own in zip(*rates)), f"{median(b / a for a, b in rates):.2f}"]
        accepted = f"{guessed.accepted_drafts} of {len(guessed.token_ids)}"
        rows.append([name, *figures, accepted, without.token_ids == guessed.token_ids])
table(["", "off, tokens/s", "ngram, tokens/s", "ratio", "tokens guessed", "same answer"], rows)
