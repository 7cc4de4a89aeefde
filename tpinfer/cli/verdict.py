"""What `plan` prints."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from tpinfer.batch.survey import Survey
from tpinfer.errors import EXIT_ROWS_FAILED, DoesNotFit
from tpinfer.log import GIB, plural
from tpinfer.planner.case import Case
from tpinfer.planner.memory import RankPlan

BAR = 20
HEADER = [
    "rank",
    "heads",
    "experts",
    "weights",
    "KV",
    "~activ.",
    "~vision",
    "~graphs",
    "~reserve",
    "~peak",
    "limit",
    "",
]
LEGEND = "GiB. Columns with ~ are estimates; the others are exact. Heads are query/KV, and experts are count x width."
LISTED_PROBLEMS = 20


class Verdict:
    def __init__(self, case: Case, advice: list[str], batch: Survey | None = None) -> None:
        self.case, self.plan, self.advice, self.batch = case, case.plan(), advice, batch
        self.fits = self.plan.fits and not (batch and batch.num_too_large)

    @property
    def exit_code(self) -> int:
        if not self.fits:
            return DoesNotFit.exit_code
        return EXIT_ROWS_FAILED if self.batch and self.batch.num_unusable else 0

    def as_json(self) -> str:
        plan, batch = self.plan, self.batch
        fields = {
            "fits": self.fits,
            "model": self.case.family.name,
            "device": "cuda" if plan.target.cuda else "cpu",
            "prompt_tokens": plan.job.prompt_tokens,
            "context_tokens": plan.job.num_slots,
            "media": [visual.summary() for visual in self.case.visuals],
            "advice": self.advice,
            "ranks": [asdict(rank) | {"peak_bytes": rank.peak_bytes} for rank in plan.ranks],
        }
        if batch:
            fields |= {
                "rows": batch.num_rows,
                "total_prompt_tokens": batch.prompt_tokens,
                "largest_row": batch.largest,
                "too_large": batch.num_too_large,
                "unusable": batch.num_unusable,
                "problems": batch.problems,
            }
        return json.dumps(fields)

    def as_table(self) -> str:
        plan, family = self.plan, self.case.family
        rows = [HEADER, *(_rank_row(number, rank) for number, rank in enumerate(plan.ranks))]
        widths = [max(map(len, column)) for column in zip(*rows)]
        where = plural(plan.target.ranks, "GPU" if plan.target.cuda else "CPU rank")
        prompt = f"a prompt of {plan.job.prompt_tokens:,} tokens in " if plan.job.prompt_tokens else ""
        context = f"a context of {plan.job.num_slots:,} tokens"
        lines = [
            f"{family.name} in {family.blueprint.dtype_name} on {where}, with {prompt}{context}",
            "",
            *("  ".join(cell.rjust(width) for cell, width in zip(row, widths)).rstrip() for row in rows),
            "",
            LEGEND,
            *(_batch_lines(self.batch) if self.batch else []),
            *(["It fits."] if self.fits else []),
            *self.advice,
        ]
        return "\n".join(lines)


def _rank_row(number: int, rank: RankPlan) -> list[str]:
    parts = (rank.weight_bytes, rank.kv_bytes, rank.activation_bytes, rank.vision_bytes, rank.graph_bytes)
    figures = [f"{size / GIB:.2f}" for size in (*parts, rank.reserve_bytes, rank.peak_bytes, rank.limit_bytes)]
    share = rank.peak_bytes / max(1, rank.limit_bytes)
    bar = f"[{'#' * min(BAR, round(share * BAR)):.<{BAR}}]{'>' if share > 1 else ' '}{share:4.0%}"
    experts = f"{rank.experts}x{rank.expert_width}" if rank.experts else "-"
    return [str(number), f"{rank.heads}/{rank.kv_heads}", experts, *figures, bar]


def _batch_lines(batch: Survey) -> Iterator[str]:
    yield f"{plural(batch.num_rows, 'row')}, with {plural(batch.prompt_tokens, 'prompt token')} in all."
    if batch.largest:
        yield f"The largest is {batch.largest['id']!r}, with {batch.largest['prompt_tokens']:,}."
    if batch.problems:
        yield f"{batch.num_unusable:,} cannot be read, and {batch.num_too_large:,} would not fit:"
        yield from (f"  {problem['id']!r}: {problem['error']}" for problem in batch.problems[:LISTED_PROBLEMS])
    if len(batch.problems) > LISTED_PROBLEMS:
        yield "  --json lists more."
