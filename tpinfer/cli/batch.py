"""A table or a folder of questions, answered into a file that can be resumed."""

import json
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TextIO

from tpinfer import log
from tpinfer.batch.job import KEPT_MEDIA, Job
from tpinfer.batch.provenance import short_hash
from tpinfer.batch.resuming import REDO_CUT_OFF
from tpinfer.batch.shards import which_shard
from tpinfer.cli import inputs, signals
from tpinfer.cli.arguments import Arguments, BatchOptions, GeneralOptions
from tpinfer.cli.start import join_ranks, remark_on_layout_for_many, set_up_job
from tpinfer.engine.client import Client
from tpinfer.engine.outputs.detokenizer import Detokenizer
from tpinfer.engine.outputs.step_output import StepOutput
from tpinfer.engine.setup import Setup
from tpinfer.errors import EXIT_ROWS_FAILED, InputError, Stopped
from tpinfer.families.visuals import Library
from tpinfer.options import ConcurrencyOptions, ModelOptions
from tpinfer.options.engine import CPU_MODEL

#: With a slower disk than this allows for, the engine waits.
MOST_UNWRITTEN = 64


def main(arguments: Arguments, out: TextIO) -> int:
    values = arguments.values
    world = join_ranks(arguments)
    redo = BatchOptions.pick(values).redo or ()
    job = world.together(lambda: _open_job(arguments) if world.rank == 0 else None)
    with ExitStack() as stack:
        if job:
            stack.callback(job.results.close)
        max_num_seqs = ConcurrencyOptions.pick(values).max_num_seqs
        earlier = world.on_first(lambda: _with_earlier_dtype(values, job) if job and "all" not in redo else values)
        setup = set_up_job(replace(arguments, values=earlier), max_num_seqs)
        count = world.on_first(lambda: job.resume(_model_of(setup), redo) if job else 0)
        if count:
            setup.prepare_for_engine()
            setup.require_weights_fit()
            remark_on_layout_for_many(arguments, setup)
            client = stack.enter_context(Client(setup, partial(Setup.plan_pool, fills_card=True)))
            library = Library(setup.model_options.timeout, KEPT_MEDIA)
            build: Any = job and (lambda number: job.build(number, client.builder, library))
            stack.enter_context(signals.stopping_together(world))
            outputs = stack.enter_context(closing(client.answer_all(count, build)))
        started = time.perf_counter()
        try:
            if job and count:
                _answer(job, client.detokenizer, outputs, count)
            elif count:
                for _ in outputs:
                    pass
        except Stopped:
            world.together(lambda: job.close() if job else None)
            raise
        finally:
            if job:
                _summarise(job, time.perf_counter() - started, out if GeneralOptions.pick(values).json else None)
        world.together(lambda: job.close() if job else None)
    return EXIT_ROWS_FAILED if world.broadcast_object(job and job.tally["failed"]) else 0


def _open_job(arguments: Arguments) -> Job:
    options = BatchOptions.pick(arguments.values)
    if not options.output:
        raise InputError("batch needs --output, the file for its results.")
    shard = _, count = which_shard(options.shard)
    job = Job(lambda fingerprints: inputs.batch_rows(arguments, shard, fingerprints), options.output, shard)
    if count > 1 and not options.shard:
        log.note(
            f"As one task of a SLURM array of {count}, this job takes only {len(job.rows):,} of the "
            f"{log.plural(job.rows.num_in_all_shards, 'row')}. If each task has an input of its own, give --shard 0/1."
        )
    return job


def _with_earlier_dtype(values: dict[str, Any], job: Job) -> dict[str, Any]:
    """Results of the CPU's default model may be in float32, which was once its default. They go on in that."""
    options = ModelOptions.pick(values)
    is_default = not options.named_model and options.dtype == "auto"
    settings = job.earlier_settings() if is_default else {}
    if (settings.get("model"), settings.get("dtype")) != (CPU_MODEL, "float32"):
        return values
    log.note("The results so far are in float32, so the job goes on in that.")
    return values | {"dtype": "float32"}


def _model_of(setup: Setup) -> dict[str, Any]:
    files = setup.blueprint.files
    unusual = {
        "tokenizer": setup.model_options.tokenizer if files.tokenizer_folder else None,
        "hf_overrides": setup.model_options.hf_overrides and short_hash(setup.model_options.hf_overrides),
        "kv_cache_dtype": "fp8" if setup.options.kv_cache_dtype == "fp8" else None,
        "quantization": None if setup.blueprint.quantization else setup.model_options.quantization,
        "speech_model": None if setup.model_options.speech_model == "auto" else setup.model_options.speech_model,
        "lora": files.adapter_identity(),
    }
    usual = {"model": files.given_name, "weights": files.identity(), "dtype": setup.blueprint.dtype_name}
    return usual | {key: value for key, value in unusual.items() if value}


def _answer(job: Job, detokenizer: Detokenizer, outputs: Iterable[StepOutput], count: int) -> None:
    """Another thread writes and syncs each result, so that no step waits for the disk."""

    def record(output: StepOutput) -> None:
        outcome = {"error": str(output.error)} if output.error else _outcome(detokenizer, output)
        job.finish(output.request_id.number, outcome)
        progress.advance()

    writes: deque[Future[None]] = deque()
    with closing(log.Progress("Answering", count, "row")) as progress, ThreadPoolExecutor(1) as writer:
        for output in outputs:
            writes.append(writer.submit(record, output))
            while writes and (writes[0].done() or len(writes) > MOST_UNWRITTEN):
                writes.popleft().result()
    for write in writes:
        write.result()


def _outcome(detokenizer: Detokenizer, output: StepOutput) -> dict[str, Any]:
    """With log-probabilities come the tokens' texts, since `export` has no tokenizer."""
    result = detokenizer.result(output)
    if result.top_logprobs is None:
        return result.to_dict()
    assert output.summary
    tokens = [token for completion in output.summary.completions for token in completion.tokens]
    token_ids = {own for token in tokens for own in (token.token_id, *dict(token.top))}
    return result.to_dict() | {"token_texts": {own: detokenizer.token_text(own) for own in sorted(token_ids)}}


def _summarise(job: Job, seconds: float, out: TextIO | None) -> None:
    tally = job.tally
    left = tally["rows"] - sum(tally[key] for key in ("answered", "failed", "skipped", "cut_off_thinking"))
    rate = f" {tally['tokens'] / seconds:.1f} tokens/s." if tally["tokens"] else ""
    log.note(
        f"{job.results.name}: {tally['answered']:,} answered, {tally['failed']:,} failed, "
        f"{tally['skipped']:,} answered before, {left:,} left.{rate}"
    )
    if tally["cut_off_thinking"]:
        log.note(f"{log.plural(tally['cut_off_thinking'], 'row')} ended while thinking, with no answer. {REDO_CUT_OFF}")
    num_cut_off = tally["cut_off"] - tally["cut_off_thinking"]
    if num_cut_off:
        log.note(f"--max-tokens cut off {log.plural(num_cut_off, 'answer')}. --redo cut-off answers them again.")
    with suppress(BrokenPipeError):  # the exit code still has to say how the rows went
        if out:
            print(
                json.dumps({"output": job.results.name, **tally, "left": left, "seconds": seconds}),
                file=out,
                flush=True,
            )
