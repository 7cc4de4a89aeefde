"""What this rank does in a step, which follows from its place in the layout."""

from tpinfer.engine.core import Core
from tpinfer.engine.ranks.first_stage import FirstStage
from tpinfer.engine.ranks.pipeline import LaterStage, Pipeline
from tpinfer.engine.ranks.replicas import FirstReplica, OtherReplica
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.setup import Setup

Role = FirstStage | LaterStage


def take_role(setup: Setup, runner: Runner, max_num_batched_tokens: int) -> Role:
    """Every rank calls this at the same point."""
    layout, position = setup.layout, setup.position
    tags = setup.world.take_tags(layout.pp + 2)
    stage_tags, replica_tags = tags[:-2], tags[-2:]
    if position.stage:
        return LaterStage(setup, runner, stage_tags)
    pipeline = Pipeline(setup, runner, stage_tags) if layout.pp > 1 else None
    core = Core(runner, pipeline, max_num_batched_tokens, setup.safer_dtypes())
    if layout.dp == 1:
        return FirstStage(core)
    return (OtherReplica if position.replica else FirstReplica)(core, setup, replica_tags)
