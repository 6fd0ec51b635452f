"""The two stages that ranks share. Their messages are the same whichever back end made the moments."""

from .._core.operands import Needs
from .._core.problem import Problem
from .._core.stages import Call, Refusal, Stage, Stages, State, Step
from .._statistics import ranks


def declines(problem: Problem, stage: Stage) -> Refusal | None:
    return None


def prepare(problem: Problem, stages: Stages, needs: Needs) -> Step:
    return _merge_moments if stages == (Stage.MERGE,) else _add_sums


def _merge_moments(call: Call) -> None:
    assert call.cov is not None
    state = State(call)
    ranks.merge_moments(call.problem, state["count"], state["shift"], state["delta"], call.cov)


def _add_sums(call: Call) -> None:
    assert call.sums is not None
    if call.total is None:  # a back end may have left a copy where it will look for the total
        call.total = call.sums.clone()
    ranks.sum_in_place(call.total, call.problem.recipe.process_group)
