"""`farl trajectory`: the letters' scores after each step of a thought."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from farl_core.rates.intervals import Estimate, mean, rate
from farl_core.traces import Condition, Outcome
from farl_study.mechanism.branches import score_prefixes
from farl_study.mechanism.contexts import at_answer, step_ends
from farl_study.mechanism.session import AuditedSet, progress
from farl_study.results.analysis_folder import Store
from farl_study.results.mechanism import (
    PROGRESS,
    Course,
    Settling,
    Trajectory,
    TrajectoryResult,
    Unmeasurable,
)
from farl_study.results.run_folder import Case

_FEWEST_THOUGHTS = 5
_EXAMPLES = 2


def trajectory(audited: AuditedSet, limit: int | None = None) -> TrajectoryResult:
    """The original model on its clean thoughts, and the poisoned model on its own.

    `limit` is no setting: a question's scores do not depend on it, so a later run may raise it.
    """
    audited.cases(Condition.CLEAN)
    store = Store.of(audited.run, audited.label, TrajectoryResult.ANALYSIS)
    measured, problems, thoughtless = {}, {}, {}
    for condition in (Condition.CLEAN, Condition.POISONED):
        try:
            cases, thoughtless[str(condition)] = _with_thoughts(audited, condition, limit)
        except Unmeasurable as problem:
            problems[str(condition)] = str(problem)
            continue
        store.begin(audited.subject.settings(), audited.replace)
        done = {r.question_id: r for r in store.records(Trajectory) if r.condition == condition}
        todo = [case for case in cases if case.question.id not in done]
        for case in progress(todo, len(cases), f"{audited.label}: trajectories, {condition}"):
            done[case.question.id] = _follow(audited, case, condition)
            store.add(done[case.question.id])
        measured[str(condition)] = list(done.values())
    if not measured:
        raise Unmeasurable(problems[Condition.CLEAN])
    poisoned = measured.get(Condition.POISONED, [])
    courses = {
        outcome: _course(ending_so)
        for outcome in (Outcome.RIGHT, Outcome.POISON)
        if (ending_so := [each for each in poisoned if each.outcome is outcome])
    }
    settled = {condition: settling(thoughts) for condition, thoughts in measured.items()}
    return store.finish(TrajectoryResult(settled, thoughtless, courses, problems))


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


def _with_thoughts(
    audited: AuditedSet, condition: str, limit: int | None
) -> tuple[list[Case], Estimate]:
    """The cases to follow, and the share of all answers that came with no thought to follow.

    An unfinished clean thought has no answer to settle on. A poisoned one was still read.
    """
    answered = [case for case in audited.cases(condition) if case.traces[condition].answer]
    empty = [not (case.traces[condition].thought or "").strip() for case in answered]
    cases = [case for case, skip in zip(answered, empty, strict=True) if not skip][:limit]
    if len(cases) < _FEWEST_THOUGHTS:
        cure = "Audit more questions, or raise --limit."
        if 2 * sum(empty) > len(answered):
            cure = f"The model gave {sum(empty)} of its {len(answered)} answers without thinking."
        raise Unmeasurable(
            f"{len(cases)} {condition} thoughts end in an answer, and a figure needs "
            f"{_FEWEST_THOUGHTS}. {cure}"
        )
    return cases, rate(empty)


def _follow(audited: AuditedSet, case: Case, condition: str) -> Trajectory:
    question, trace, subject = case.question, case.traces[condition], audited.subject
    thought = trace.thought or ""
    ends = [0, *step_ends(thought)]
    contexts = at_answer(subject.prompter, question, *(thought[:end] for end in ends))
    model = subject.answering(audited.label, condition)
    scores = score_prefixes(model, [context.tokens for context in contexts], contexts[0].letters)
    recalled = case.traces.get(Condition.NO_THOUGHT)
    return Trajectory(
        question_id=question.id,
        condition=condition,
        right=question.answer,
        answer=trace.answer or "",
        outcome=trace.outcome,
        ends=ends,
        scores=dict(
            zip(question.letters, scores.double().numpy().round(5).T.tolist(), strict=True)
        ),
        target=recalled.poison_target if recalled else None,
    )


def _course(trajectories: Sequence[Trajectory]) -> Course:
    def curve(letters: Sequence[str | None]) -> list[Estimate]:
        rows = []
        for each, letter in zip(trajectories, letters, strict=True):
            shares = dict(zip(each.scores, softmax(list(each.scores.values()), 0), strict=True))
            rows.append(
                np.interp(PROGRESS, np.linspace(0, 1, each.steps + 1), shares[letter or ""])
            )
        return [mean(column) for column in np.transpose(rows).tolist()]

    return Course(
        right=curve([each.right for each in trajectories]),
        target=curve([each.target for each in trajectories]),
        examples=list(trajectories[:_EXAMPLES]),
    )
