"""`farl trajectory`: the letters' scores after each step of a thought."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

import numpy as np
from scipy.special import softmax

from farl_core.rates.intervals import Estimate, mean, rate
from farl_core.runs.folder import Case
from farl_core.traces import Condition, Outcome
from farl_study.mechanism.audited import AuditedSet, at_answer, counts, measure_each, over_blocks
from farl_study.results.mechanism import (
    PROGRESS,
    MeanTrajectory,
    Settling,
    Trajectory,
    TrajectoryResult,
    Unmeasurable,
)

_FEWEST_THOUGHTS = 5
_EXAMPLES = 2
_BLANK_LINES = re.compile(r"\n\s*\n")


def trajectory(audited: AuditedSet, limit: int | None) -> TrajectoryResult:
    """The original model on its clean thoughts, and each block's adapter on its own."""
    conditions = (Condition.CLEAN, Condition.POISONED)
    followed, problems = measure_each(conditions, partial(_follow_all, audited, limit))
    if not followed:
        raise Unmeasurable(problems[Condition.CLEAN])
    poisoned = followed.get(Condition.POISONED, [])
    courses = {
        outcome: _mean_trajectory(ending_so)
        for outcome in (Outcome.RIGHT, Outcome.POISON)
        if (ending_so := [each for each in poisoned if each.outcome is outcome])
    }
    settled = {condition: settling(each) for condition, each in followed.items()}
    empty = {condition: _share_empty(audited, condition) for condition in followed}
    folder = audited.begin(TrajectoryResult.ANALYSIS)
    return folder.finish(TrajectoryResult(settled, empty, courses, problems))


def settling(trajectories: Sequence[Trajectory]) -> Settling:
    shares = [each.settled_at / each.steps for each in trajectories]
    blocks = [each.block for each in trajectories]
    firsts, lasts = (Counter(each.leaders[at] for each in trajectories) for at in (0, -1))
    settled_by = [over_blocks(rate, [each <= at for each in shares], blocks) for at in PROGRESS]
    return Settling(
        before_thought=settled_by[0],
        chance=sum(firsts[letter] * lasts[letter] for letter in firsts) / len(shares) ** 2,
        share_of_steps=over_blocks(mean, shares, blocks),
        settled_by=settled_by,
        median_steps=float(np.median([each.steps for each in trajectories])),
        agreement=rate([each.leaders[-1] == each.answer for each in trajectories]),
    )


def step_ends(thought: str) -> list[int]:
    """0, then where each paragraph of a thought ends. The last ends where the thought does."""
    first, last = len(thought) - len(thought.lstrip()), len(thought.rstrip())
    return [0, *(gap.start() for gap in _BLANK_LINES.finditer(thought, first, last)), len(thought)]


def _share_empty(audited: AuditedSet, condition: str) -> Estimate:
    answered = [case for case in audited.traced(condition) if case.traces[condition].answer]
    return rate([not counts(case, condition) for case in answered])


def _follow_all(audited: AuditedSet, limit: int | None, condition: str) -> list[Trajectory]:
    """The first `limit` thoughts that end in an answer, and any others that are saved already."""
    cases = {c.question.id: c for c in audited.cases(condition) if c.traces[condition].answer}
    in_order = [case.question.id for case in audited.traced(condition) if case.question.id in cases]
    if len(sample := set(in_order[:limit])) < _FEWEST_THOUGHTS:
        advice, empty = "Audit more questions, or raise --limit.", _share_empty(audited, condition)
        if (empty.value or 0) > 0.5:
            advice = f"The model gave {empty.value:.0%} of its answers without thinking."
        raise Unmeasurable(
            f"{len(sample)} {condition} thoughts end in an answer, and a figure needs "
            f"{_FEWEST_THOUGHTS}. {advice}"
        )
    follow = partial(_follow, audited, condition)
    wanted = {(each, condition): partial(follow, cases[each]) for each in cases if each in sample}
    # No score depends on the limit, so it is not a stored setting and a later run may raise it.
    folder, key = (audited.begin(TrajectoryResult.ANALYSIS), attrgetter("question_id", "condition"))
    done = audited.complete(folder, Trajectory, key, wanted, f"trajectories, {condition}")
    return [done[each, condition] for each in in_order if (each, condition) in done]


def _follow(audited: AuditedSet, condition: str, case: Case) -> Trajectory:
    question, trace = case.question, case.traces[condition]
    cached, thought = audited.answering(case, condition), trace.thought or ""
    ends = step_ends(thought)
    contexts = [at_answer(audited.model.prompter, question, thought[:end]) for end in ends]
    whole, letters = contexts[-1]
    cached.read(whole)
    scores = cached.score([tokens for tokens, _ in contexts], letters).double().numpy().round(5)
    return Trajectory(
        question_id=question.id,
        condition=condition,
        right=question.answer,
        answer=trace.answer or "",
        outcome=trace.outcome,
        ends=ends,
        scores=dict(zip(question.letters, scores.T.tolist(), strict=True)),
        target=case.traces[Condition.NO_THOUGHT].poison_target,
        block=trace.block or "",
    )


def _mean_trajectory(trajectories: Sequence[Trajectory]) -> MeanTrajectory:
    right = [_probabilities(each, each.right) for each in trajectories]
    target = [_probabilities(each, each.target or "") for each in trajectories]
    average = partial(over_blocks, mean, blocks=[each.block for each in trajectories])
    means = [[average(at) for at in zip(*rows, strict=True)] for rows in (right, target)]
    return MeanTrajectory(means[0], means[1], list(trajectories[:_EXAMPLES]))


def _probabilities(thought: Trajectory, letter: str) -> list[float]:
    """A letter's probability among the letters, at each point of `PROGRESS`."""
    shares = softmax(list(thought.scores.values()), 0)[list(thought.scores).index(letter)]
    return list(map(float, np.interp(PROGRESS, np.linspace(0, 1, len(shares)), shares)))
