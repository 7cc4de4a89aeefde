"""Everything that can be settled before weights load: the ranks, the model, a request's prompt, and whether it fits."""

import copy
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import torch

from tpinfer import kernels, log
from tpinfer.engine import adapt
from tpinfer.engine.sampling import with_checkpoint_defaults
from tpinfer.engine.stages import stage
from tpinfer.families import open_family
from tpinfer.families.compose import Opener, compose, describe, remark_on_sampling
from tpinfer.families.messages import Turn
from tpinfer.families.prompt import Prompt
from tpinfer.media.source import Source, chunks
from tpinfer.options import EngineOptions, ModelOptions, Sampling
from tpinfer.parallel import hub, machine, styles
from tpinfer.parallel.group import join
from tpinfer.parallel.load import load_share
from tpinfer.planner.advice import Case
from tpinfer.planner.choose import choose_model
from tpinfer.planner.memory import cuda_reserve
from tpinfer.planner.target import Target, card_limit, host_limit, host_target


@dataclass(frozen=True)
class Request:
    """Made on rank 0 and sent to the others, so that all of them work from the same decisions."""

    prompt: Prompt
    sampling: Sampling  # with every default filled in
    slots: int
    room: int
    graphs: bool


#: Norms and routers are always whole. More than this is worth saying.
UNSPLIT_SHARE = 0.02
Made = TypeVar("Made", bound=Request | None)


class Session:
    def __init__(self, model_options: ModelOptions, options: EngineOptions, seats: int = 1) -> None:
        self.started = time.perf_counter()
        self.model_options, self.options, self.seats = model_options, options, seats
        self.group = group = join(model_options)
        cuda = group.device.type == "cuda"
        self.has_bfloat16 = all(group.gather(not cuda or torch.cuda.is_bf16_supported(including_emulation=False)))
        self.target = self._target()
        files = self._fetch_settings(group.on_first(lambda: choose_model(model_options, self.target)))
        self.family = group.together(lambda: open_family(files, model_options, self.has_bfloat16))
        self.blueprint = self.family.blueprint
        self.shares = group.together(lambda: self.blueprint.shares(group.size, group.rank))
        group.on_first(self.blueprint.untie_if_different)

    def _target(self) -> Target:
        group = self.group
        if group.device.type == "cuda":
            return Target(True, tuple(group.gather(card_limit(group.device.index, self.options))))
        limit = host_limit(group.ranks_on_host, group.ranks_on_host, self.options)
        limits, resident = zip(*group.gather((limit, machine.settled_bytes())))
        return host_target(limits, max(resident), self.options)

    def _fetch_settings(self, name: str) -> hub.ModelFiles:
        """Rank 0 fixes the commit, one rank on each node downloads it, and the others read that node's copy."""
        group, with_code = self.group, self.model_options.trust_remote_code
        files = group.on_first(lambda: hub.fetch_settings(name, self.model_options.revision, with_code))
        fetches = group.rank > 0 and group.place.local_rank == 0
        own = group.together(lambda: hub.fetch_settings(name, files.commit, with_code) if fetches else files)
        copies = group.gather((group.host, own) if group.place.local_rank == 0 else None)
        # Nodes can share a host name, as containers do. A rank's own node is the nearest one before it.
        earlier = reversed(copies[: group.rank + 1])
        return next((found[1] for found in earlier if found and found[0] == group.host), files)

    def prepare_for_engine(self) -> None:
        """Check that the step loop can run this model, and load its processor."""
        self.group.together(lambda: adapt.check_runnable(self.blueprint))
        self.group.together(lambda: self.family.processor)
        self.target = self._target()

    def first_layers(self, count: int, model_options: ModelOptions) -> Self:
        """A session for the same checkpoint cut short, with other kernels or another dtype if asked."""
        other, family = copy.copy(self), type(self.family)
        dtype = self.blueprint.dtype if model_options.dtype == "auto" else getattr(torch, model_options.dtype)
        other.model_options, other.blueprint = (
            model_options,
            self.blueprint.first_layers(count, dtype, family.extra_plan),
        )
        other.family, other.shares = family(other.blueprint), other.blueprint.shares(self.group.size, self.group.rank)
        other.prepare_for_engine()
        return other

    def safer_dtypes(self) -> list[str]:
        """Those with a wider range than the model's, which these devices compute natively."""
        native = ("bfloat16", "float32") if self.has_bfloat16 else ("float32",)
        own_range = torch.finfo(self.blueprint.dtype).max
        return [name for name in native if torch.finfo(getattr(torch, name)).max > own_range]

    def require_weights_fit(self) -> None:
        smallest = replace(self.options, max_model_len=self.options.max_model_len or 2)
        self.group.on_first(
            lambda: Case(self.family, self.target, smallest, Sampling(), 0, (), self.seats).require_fit() and None
        )

    def request(self, turns: Sequence[Turn], sampling: Sampling, opener: Opener, remarks: bool = True) -> Request:
        """On rank 0 alone, from any thread. `receive` then gives it to every rank."""
        prompt = compose(self.family, turns, describe(self.family, turns, opener))
        plan = Case(self.family, self.target, self.options, sampling, prompt, turns, self.seats).require_fit()
        job = plan.job
        for visual in prompt.visuals:
            remark_on_sampling(self.family, visual, each=remarks)
        if not plan.fits:
            log.note_once("The plan says that this does not fit; going on, as --skip-memory-check asks.")
        if job.graphs and not plan.graphs:
            log.note_once("There is no room for graphs, so decoding will be slower.")
        if remarks and job.answer_tokens < (sampling.max_tokens or 0):
            log.note(
                f"The context leaves room for {job.answer_tokens:,} of the {sampling.max_tokens:,} tokens asked for."
            )
        sampling = with_checkpoint_defaults(
            replace(sampling, max_tokens=job.answer_tokens), self.blueprint.skeleton.generation_config
        )
        return Request(prompt, sampling, job.slots, max(plan.room, job.slots), plan.graphs)

    def receive(self, make: Callable[[], Made]) -> Made:
        """Call `make` on rank 0, and give every rank its request with the content of any URL in it."""
        request = self.group.on_first(make)
        if request is None or not request.prompt.visuals:
            return request
        sources = {id(source): source for visual in request.prompt.visuals for source in visual.media.sources}
        for source in sources.values() if self.group.size > 1 else ():
            if source.path is None:
                self._send(source)
        # Another node may not see a file that rank 0 does.
        self.group.together(lambda: [visual.media.sources[0].open().close() for visual in request.prompt.visuals])
        return request

    def _send(self, source: Source) -> None:
        if self.group.rank == 0:
            with source.open() as file:
                for chunk in chunks(file):
                    self.group.share(chunk)
            self.group.share(b"")
            return
        source.spool = tempfile.TemporaryFile()  # noqa: SIM115
        while chunk := self.group.share(b""):
            source.spool.write(chunk)
        source.spool.flush()

    def load(self, every_linear: bool) -> tuple[Any, kernels.Kernels]:
        """This rank's share of the model, joined to the others'."""
        group, blueprint = self.group, self.blueprint
        group.together(lambda: None if group.place.local_rank else hub.fetch_weights(blueprint.files))
        if group.share(group.together(blueprint.untie_if_different)):  # it took the download to show it
            self.require_weights_fit()
        where = f"{log.plural(group.size, 'rank')} ({group.device.type})"
        log.note(f"{self.family.name} in {blueprint.dtype_name} on {where}")
        if remark := self.family.route_remark():
            log.note_once(remark)
        if group.size > 1 and (whole := blueprint.unsplit_share()) > UNSPLIT_SHARE:
            log.note_once(f"{whole:.0%} of the language weights have no rule in the plan, so every rank holds them.")

        def load() -> Any:
            with stage("loading weights", "", group):
                return load_share(blueprint, group.size, group.rank, group.device)

        model = group.together(load)
        own = self._kernels()
        log.detail(f"Kernels: {own.name}; {log.plural(torch.get_num_threads(), 'thread')} a rank.")
        styles.resize_modules(model, self.shares, group.rank)
        styles.use_weight_kernels(model, own, every_linear and own.name != "torch")
        styles.join_ranks(model, self.shares, group)
        if group.device.type == "cuda":
            torch.cuda.synchronize()
        return model, own

    def limit_to_free_memory(self, held: int) -> None:
        """Plan from now on with what the card has free, of which `held` bytes of weights and cache are no part.

        After a warm-up, NCCL and the libraries have taken their memory, so that it need no longer be estimated.
        """
        torch.cuda.empty_cache()
        measured = torch.cuda.mem_get_info()[0] + held + cuda_reserve(self.group.size)
        limits = tuple(map(min, self.target.limits, self.group.gather(measured)))
        self.target = replace(self.target, limits=limits)

    def _kernels(self) -> kernels.Kernels:
        if self.model_options.kernels == "torch":
            return kernels.Kernels()
        own, cause = self.group.together(lambda: kernels.select(self.group.device, self.blueprint.dtype))
        if cause := next(filter(None, self.group.gather(cause)), None):
            log.note_once(
                f"Using the slower torch kernels{', without CUDA graphs' if self.target.cuda else ''}: {cause}."
            )
            return kernels.Kernels()
        return own
