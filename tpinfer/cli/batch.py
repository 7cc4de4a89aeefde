"""A table or a folder of questions, answered into a file that can be resumed."""

import json
import time
from collections import Counter
from contextlib import ExitStack, closing
from typing import TextIO

from tpinfer import log
from tpinfer.batch.results import ResultsFile
from tpinfer.batch.rows import Defaults, Row, read_rows
from tpinfer.batch.shards import shard_path, which_shard
from tpinfer.batch.work import Preparer, sharing_together
from tpinfer.cli import inputs, signals
from tpinfer.cli.arguments import Arguments, BatchOptions, GeneralOptions, PromptOptions
from tpinfer.cli.start import join_ranks
from tpinfer.engine.engine import Engine
from tpinfer.engine.session import Session
from tpinfer.errors import EXIT_ROWS_FAILED, InputError, TpinferError
from tpinfer.options import EngineOptions, MediaOptions, ModelOptions, Sampling


class _Job:
    """Rank 0's part: the rows, their file and the tally."""

    def __init__(self, arguments: Arguments) -> None:
        values, options, prompts = (
            arguments.values,
            BatchOptions.pick(arguments.values),
            PromptOptions.pick(arguments.values),
        )
        if not options.output:
            raise InputError("batch needs --output, the file for its results.")
        index, count = which_shard(options.shard)
        defaults = Defaults(
            inputs.prompt_text(prompts), prompts.system, Sampling.pick(values), MediaOptions.pick(values)
        )
        self.rows: list[Row] = read_rows(arguments.inputs, defaults)[index::count]
        self.results = ResultsFile(shard_path(options.output, index, count))
        self.tally = Counter(rows=len(self.rows), answered=0, failed=0, skipped=0, cut_off=0, tokens=0)

    def resume(self, session: Session) -> int:
        files, dtype = session.blueprint.files, session.blueprint.dtype_name
        self.rows = sharing_together(
            self.results.resume(self.rows, {"model": files.name, "weights": files.identity(), "dtype": dtype})
        )
        self.tally["skipped"] = self.tally["rows"] - len(self.rows)
        return len(self.rows)

    def answer(self, engine: Engine, preparer: Preparer) -> None:
        with closing(log.Progress("Answering", len(self.rows), "row")) as progress:
            for number, event in engine.serve(len(self.rows), preparer.fetch):
                row = self.rows[number]
                if isinstance(event, TpinferError):
                    self.results.append(row, {"error": str(event)})
                    self.tally["failed"] += 1
                    log.note(f"Row {row.id!r} failed: {event}")
                elif result := event.result:
                    self.results.append(row, result.to_dict())
                    self.tally.update(
                        answered=1, cut_off=int(result.finish_reason == "length"), tokens=len(result.token_ids)
                    )
                else:
                    continue
                progress.advance()

    def summarise(self, seconds: float, out: TextIO | None) -> None:
        tally = self.tally
        left = tally["rows"] - tally["answered"] - tally["failed"] - tally["skipped"]
        rate = f" {tally['tokens'] / seconds:.1f} tokens/s." if tally["tokens"] else ""
        log.note(
            f"{self.results.name}: {tally['answered']:,} answered, {tally['failed']:,} failed, "
            f"{tally['skipped']:,} answered before, {left:,} left.{rate}"
        )
        if tally["cut_off"]:
            log.note(f"--max-tokens cut off {log.plural(tally['cut_off'], 'answer')}.")
        if out:
            print(
                json.dumps({"output": self.results.name, **tally, "left": left, "seconds": seconds}),
                file=out,
                flush=True,
            )


def main(arguments: Arguments, out: TextIO) -> int:
    values, group = arguments.values, join_ranks(arguments)
    job = group.together(lambda: _Job(arguments) if group.rank == 0 else None)
    with ExitStack() as stack:
        if job:
            stack.callback(job.results.close)
        session = Session(ModelOptions.pick(values), EngineOptions.pick(values), BatchOptions.pick(values).max_num_seqs)
        count = group.on_first(lambda: job.resume(session) if job else 0)
        if count:
            session.prepare_for_engine()
            session.require_weights_fit()
            engine = stack.enter_context(Engine.from_session(session))
            # Only now: building a model changes torch's default dtype for every thread.
            preparer = stack.enter_context(closing(Preparer(session, job.rows if job else [])))
            stack.enter_context(signals.stopping_together(group))
        started = time.perf_counter()
        try:
            if job and count:
                job.answer(engine, preparer)
            elif count:
                for _ in engine.serve(count, preparer.fetch):
                    pass
        finally:
            if job:
                job.summarise(time.perf_counter() - started, out if GeneralOptions.pick(values).json else None)
    return EXIT_ROWS_FAILED if group.share(job and job.tally["failed"]) else 0
