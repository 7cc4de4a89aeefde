"""Plans a server's memory, for the largest request that it will admit."""

from dataclasses import replace

from tpinfer import log
from tpinfer.engine.inputs.builder import RequestBuilder
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.engine.setup import Setup
from tpinfer.model.weights import hub
from tpinfer.options import RequestOptions
from tpinfer.planner.serving import LargestRequest, admit, require_server_fit
from tpinfer.speech.whisper import find_model


class ServerPlan:
    """Only rank 0 makes it."""

    largest: LargestRequest

    def __init__(self, defaults: RequestOptions) -> None:
        self.defaults = defaults

    def make_before_loading(self, setup: Setup) -> None:
        if setup.model_options.speech_model:  # now, and not during the first request
            hub.fetch_weights(find_model(setup.model_options.speech_model, setup.target.cuda))
        self.largest = require_server_fit(setup.empty_case(self.defaults))
        log.note(f"It fits. {self.largest.summary()}")

    def make_after_loading(self, setup: Setup) -> PoolPlan:
        """Plan again, now that a card's free memory has been measured."""
        earlier = self.largest.summary()
        self.largest = require_server_fit(setup.empty_case(self.defaults))
        if self.largest.summary() != earlier:
            log.note(f"With the memory that is free after loading: {self.largest.summary()}")
        return setup.plan_pool(self.largest.kv_capacity, fills_card=True)

    def request_builder(self, setup: Setup, pool_plan: PoolPlan) -> RequestBuilder:
        """Return a builder that keeps to the planned context, and refuses without a search for remedies."""
        options = replace(setup.options, max_model_len=self.largest.context)
        return RequestBuilder(replace(setup, options=options), pool_plan, judge=admit)
