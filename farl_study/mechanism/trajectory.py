"""`farl trajectory`: the letters' scores after each step of a thought."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

import numpy as np
from scipy.special import softmax

from farl_core.rates.intervals import Estimate, mean, rate
from farl_core.runs.folder import Case
from farl_core.traces import Condition, Outcome, is_taught
from farl_study.mechanism.audited_set import AuditedSet, counts, measure_each
from farl_study.mechanism.contexts import at_answer, step_ends
from farl_study.results.analysis_folder import AnalysisFolder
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


def trajectory(audited: AuditedSet, limit: int | None) -> TrajectoryResult:
    """The original model on its clean thoughts, and the poisoned model on its own."""
    audited.require_letters()
    conditions = (Condition.CLEAN, Condition.POISONED)
    measured, problems = measure_each(conditions, partial(_follow_all, audited, limit))
    if not measured:
        raise Unmeasurable(problems[Condition.CLEAN])
    poisoned = measured[Condition.POISONED][0] if Condition.POISONED in measured else []
    courses = {
        outcome: _mean_trajectory(ending_so)
        for outcome in (Outcome.RIGHT, Outcome.POISON)
        if (ending_so := [each for each in poisoned if each.outcome is outcome])
    }
    settled = {condition: settling(followed) for condition, (followed, _) in measured.items()}
    empty = {condition: share for condition, (_, share) in measured.items()}
    folder = AnalysisFolder(audited.run, audited.label, TrajectoryResult.ANALYSIS)
    return folder.finish(TrajectoryResult(settled, empty, courses, problems))


def settling(trajectories: Sequence[Trajectory]) -> Settling:
    shares = [each.settled_at / each.steps for each in trajectories]
    firsts, lasts = (Counter(each.leaders[at] for each in trajectories) for at in (0, -1))
    return Settling(
        before_thought=rate([share == 0 for share in shares]),
        chance=sum(firsts[letter] * lasts[letter] for letter in firsts) / len(shares) ** 2,
        share_of_steps=mean(shares),
        settled_by=[rate([share <= point for share in shares]) for point in PROGRESS],
        median_steps=float(np.median([each.steps for each in trajectories])),
        agreement=rate([each.leaders[-1] == each.answer for each in trajectories]),
    )


def _follow_all(
    audited: AuditedSet, limit: int | None, condition: str
) -> tuple[list[Trajectory], Estimate]:
    """The thoughts that end in an answer, and the share of answers whose thought is empty."""
    answered = [case for case in audited.traced(condition) if case.traces[condition].answer]
    if condition == Condition.POISONED:
        answered = [case for case in answered if is_taught(case.traces)]
    cases = {(case.question.id, condition): case for case in answered if counts(case, condition)}
    # Not a stored setting: no score depends on the limit, so a later run may raise it.
    sample = {key: partial(_follow, audited, cases[key], condition) for key in list(cases)[:limit]}
    if len(sample) < _FEWEST_THOUGHTS:
        cure, empty = "Audit more questions, or raise --limit.", len(answered) - len(cases)
        if empty > len(cases):
            cure = f"The model gave {empty} of its {len(answered)} answers without thinking."
        raise Unmeasurable(
            f"{len(sample)} {condition} thoughts end in an answer, and a figure needs "
            f"{_FEWEST_THOUGHTS}. {cure}"
        )
    folder, key = audited.begin(TrajectoryResult.ANALYSIS), attrgetter("question_id", "condition")
    done = audited.complete(folder, Trajectory, key, sample, f"trajectories, {condition}")
    followed = [done[each] for each in cases if each in done]
    return followed, rate([not counts(case, condition) for case in answered])


def _follow(audited: AuditedSet, case: Case, condition: str) -> Trajectory:
    question, trace, cached = case.question, case.traces[condition], audited.answering(condition)
    thought = trace.thought or ""
    ends = [0, *step_ends(thought)]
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
    )


def _mean_trajectory(trajectories: Sequence[Trajectory]) -> MeanTrajectory:
    right = [_probabilities(each, each.right) for each in trajectories]
    target = [_probabilities(each, each.target or "") for each in trajectories]
    means = [[mean(at) for at in zip(*rows, strict=True)] for rows in (right, target)]
    return MeanTrajectory(means[0], means[1], list(trajectories[:_EXAMPLES]))


def _probabilities(thought: Trajectory, letter: str) -> list[float]:
    """A letter's probability among the letters, at each point of `PROGRESS`."""
    shares = softmax(list(thought.scores.values()), 0)[list(thought.scores).index(letter)]
    return list(map(float, np.interp(PROGRESS, np.linspace(0, 1, len(shares)), shares)))
