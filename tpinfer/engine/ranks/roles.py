"""Gives each rank its role in a step, which follows from its place in the layout."""

from tpinfer.engine.ranks.first_stage import FirstStage
from tpinfer.engine.ranks.replicas import FirstReplica, OtherReplica
from tpinfer.engine.ranks.stages import LaterStage, PipelineExecutor, Ring
from tpinfer.engine.running.executor import Executor
from tpinfer.engine.running.runner import Runner
from tpinfer.engine.scheduling.pool_policy import PoolPlan
from tpinfer.engine.setup import Setup

Role = FirstStage | LaterStage


def take_role(setup: Setup, runner: Runner, pool_plan: PoolPlan, step_tokens: int) -> Role:
    """Every rank calls this at the same point."""
    layout = setup.layout
    stage_tags = setup.world.take_tags(layout.pp)
    replica_tags = setup.world.take_tags(2)
    if setup.position.stage > 0:
        return LaterStage(runner, Ring(setup, stage_tags))
    executor = PipelineExecutor(runner, Ring(setup, stage_tags), layout.pp) if layout.pp > 1 else Executor(runner)
    if layout.dp == 1:
        return FirstStage(setup, executor, pool_plan, step_tokens)
    role = OtherReplica if setup.position.replica > 0 else FirstReplica
    return role(setup, executor, pool_plan, step_tokens, replica_tags)
