"""A table or a folder of questions, answered into a file that can be resumed."""

import json
import time
from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TextIO

from tpinfer import log
from tpinfer.batch.results import ResultsFile
from tpinfer.batch.rows import Defaults, Row, read_rows
from tpinfer.batch.shards import shard_path, which_shard
from tpinfer.batch.work import RowRequests, sharing_together
from tpinfer.cli import inputs, signals
from tpinfer.cli.arguments import Arguments, BatchOptions, GeneralOptions, PromptOptions
from tpinfer.cli.start import join_ranks
from tpinfer.engine.client import Client
from tpinfer.engine.generation import StepOutput
from tpinfer.engine.setup import Setup, set_up
from tpinfer.errors import EXIT_ROWS_FAILED, InputError
from tpinfer.options import ConcurrencyOptions, EngineOptions, ModelOptions, RequestOptions

#: With a slower disk than this allows for, the engine waits.
MOST_UNWRITTEN = 64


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
        defaults = Defaults(inputs.prompt_text(prompts), prompts.system, RequestOptions.pick(values))
        self.rows: list[Row] = read_rows(arguments.inputs, defaults)[index::count]
        self.results = ResultsFile(shard_path(options.output, index, count))
        self.tally = Counter(rows=len(self.rows), answered=0, failed=0, skipped=0, cut_off=0, tokens=0)

    def resume(self, setup: Setup) -> int:
        files, dtype = setup.blueprint.files, setup.blueprint.dtype_name
        model = {"model": files.name, "weights": files.identity(), "dtype": dtype}
        if files.tokenizer_folder:
            model["tokenizer"] = str(setup.model_options.tokenizer)
        self.rows = sharing_together(self.results.resume(self.rows, model))
        self.tally["skipped"] = self.tally["rows"] - len(self.rows)
        return len(self.rows)

    def answer(self, client: Client, outputs: Iterable[StepOutput]) -> None:
        """Another thread writes and syncs each result, so that no step waits for the disk."""
        writes: deque[Future[None]] = deque()
        with closing(log.Progress("Answering", len(self.rows), "row")) as progress, ThreadPoolExecutor(1) as writer:
            for output in outputs:
                writes.append(writer.submit(self._record, client, output, progress))
                while writes and (writes[0].done() or len(writes) > MOST_UNWRITTEN):
                    writes.popleft().result()
        for write in writes:
            write.result()

    def _record(self, client: Client, output: StepOutput, progress: log.Progress) -> None:
        row = self.rows[output.request_id.number]
        if output.error:
            self.results.append(row, {"error": str(output.error)})
            self.tally["failed"] += 1
            log.note(f"Row {row.id!r} failed: {output.error}")
        else:
            result = client.detokenizer.result(output)
            self.results.append(row, result.to_dict())
            self.tally["answered"] += 1
            for answer in result.answers:
                self.tally.update(cut_off=int(answer.finish_reason == "length"), tokens=len(answer.token_ids))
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
    values, world = arguments.values, join_ranks(arguments)
    job = world.together(lambda: _Job(arguments) if world.rank == 0 else None)
    with ExitStack() as stack:
        if job:
            stack.callback(job.results.close)
        max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs
        setup = set_up(ModelOptions.pick(values), EngineOptions.pick(values), max_num_seqs)
        count = world.on_first(lambda: job.resume(setup) if job else 0)
        if count:
            setup.prepare_for_engine()
            setup.require_weights_fit()
            client = stack.enter_context(closing(Client(setup)))
            requests = RowRequests(client.requests, job.rows if job else [], setup.model_options.timeout)
            stack.enter_context(signals.stopping_together(world))
            outputs = stack.enter_context(closing(client.answer_all(count, requests.build)))
        started = time.perf_counter()
        try:
            if job and count:
                job.answer(client, outputs)
            elif count:
                for _ in outputs:
                    pass
        finally:
            if job:
                job.summarise(time.perf_counter() - started, out if GeneralOptions.pick(values).json else None)
    return EXIT_ROWS_FAILED if world.broadcast_object(job and job.tally["failed"]) else 0
