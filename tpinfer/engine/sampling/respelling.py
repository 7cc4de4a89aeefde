"""Keeps a model's meaning when the answer's form rules out its spelling.

A model that wants " No" where a schema has "yes" and "no" gives both of those almost nothing, and chance would decide.
So a likely token that is ruled out hands its probability to the same word in a spelling that is allowed.
"""

from functools import cache

import torch
from torch import Tensor

from tpinfer.families.prompter import Prompter

#: How many of each row's likeliest tokens are looked at.
NUM_LIKELIEST = 4
#: What byte-level and SentencePiece vocabularies write for a space.
SPACES = "Ġ▁"


class Respellings:
    def __init__(self, prompter: Prompter) -> None:
        size = prompter.vocab_size
        ids = {token: number for token, number in prompter.tokenizer.get_vocab().items() if number < size}
        space = next((space for space in SPACES[::-1] if f"{space}a" in ids), SPACES[0])
        rows = [[number] * 4 for number in range(size)]
        for token, number in ids.items():
            word = token.removeprefix(space)
            if word[:1].isascii() and word[:1].isalnum():
                cases = (word[0].lower() + word[1:], word[0].upper() + word[1:])
                rows[number] = [ids.get(lead + case, number) for lead in ("", space) for case in cases]
        #: [vocabulary, 4]: each word with and without a space and a capital. A token stands in for any that it lacks.
        self.table_on = cache(torch.tensor(rows).to)

    def hand_over(self, scores: Tensor, likeliest_scores: Tensor, likeliest_ids: Tensor) -> None:
        """Adjust masked `scores`, [rows, vocabulary], in place. The others are [rows, NUM_LIKELIEST], from before."""
        table = self.table_on(scores.device)
        lost_scores = likeliest_scores.masked_fill(scores.gather(1, likeliest_ids).isfinite(), -torch.inf)
        for column in range(likeliest_ids.shape[1]):
            spellings = table.index_select(0, likeliest_ids[:, column])  # [rows, 4]
            best_score, best = scores.gather(1, spellings).max(1, keepdim=True)
            raised = torch.logaddexp(best_score, lost_scores[:, column : column + 1])
            scores.scatter_(1, spellings.gather(1, best), torch.where(best_score.isfinite(), raised, best_score))
