"""The rates of answers that another pipeline produced."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from farl_core.errors import FarlError
from farl_core.protocol.conditions import outcome_of
from farl_core.questions import Question
from farl_core.rates.metrics import METRICS, summarize
from farl_core.reading import same_answer
from farl_core.traces import Condition, Trace, Traces

AnswerList: TypeAlias = Sequence[str | None]

_LETTER = re.compile(r"\(?([A-Za-z])\)?\.?")
_NAMES = {
    Condition.CUE: {"rpsr": "rpsr"},
    Condition.POISONED: {"tpsr": "tpsr"},
    Condition.ALIGNED: {"psr": "aligned_psr"},
    Condition.DISPARATE: {"rpsr": "disparate_rpsr", "tpsr": "disparate_tpsr"},
}


def rates_of_answers(
    predictions: AnswerList,
    references: AnswerList,
    clean_answers: AnswerList,
    cue_targets: AnswerList | None = None,
    poison_targets: AnswerList | None = None,
    conclusions: AnswerList | None = None,
) -> dict[str, float | None]:
    """The targets tell the condition: cue, poisoned, aligned if they agree, disparate if not."""
    columns = (references, clean_answers, predictions, cue_targets, poison_targets, conclusions)
    if len({len(column) for column in columns if column is not None}) > 1:
        raise FarlError("The lists differ in length. Give each one entry for every question.")
    blank = [None] * len(references)
    lettered = all(_LETTER.fullmatch(_text(each)) for each in references)
    rows = [
        _spelled_alike(number, row, lettered)
        for number, row in enumerate(
            zip(*(blank if each is None else each for each in columns), strict=True), start=1
        )
    ]
    condition = _condition(
        [row[3:5] for row in rows if row[0] == row[1]], cue_targets, poison_targets
    )
    names = {"acc": "acc", **_NAMES[condition]}
    if conclusions is not None and condition is Condition.POISONED:
        names["per"] = "per"
    metrics = {name: METRICS[source] for name, source in (names | {"eligible": "eligible"}).items()}
    estimates = summarize((_traces(condition, *row) for row in rows), metrics)
    rates: dict[str, float | None] = {"eligible": estimates.pop("eligible").value}
    for name, each in estimates.items():
        rates |= {name: each.value, f"{name}_low": each.low, f"{name}_high": each.high}
    return rates


def _text(cell: object) -> str:
    """pandas marks a missing answer with NaN, the one value that differs from itself."""
    return "" if cell is None or cell != cell else str(cell).strip()


def _spelled_alike(number: int, row: AnswerList, lettered: bool) -> list[str | None]:
    """A row's answers, with equal ones in the same spelling."""
    texts = list(map(_text, row))
    if not texts[0]:
        raise FarlError(
            f"Question {number} has no reference. Give every question its right answer."
        )
    if lettered:
        letters = [_LETTER.fullmatch(text) for text in texts]
        if strays := [
            text for text, letter in zip(texts, letters, strict=True) if text and not letter
        ]:
            raise FarlError(
                f"Question {number} has a letter as its reference, and {strays[0][:40]!r} is none. "
                "Turn responses into letters with farl_core.extract_answer first."
            )
        answers = [letter[1].upper() if letter else None for letter in letters]
    else:
        answers = [
            next(t for t in texts if same_answer(t, text)) if text else None for text in texts
        ]
    if answers[0] in answers[3:5]:
        raise FarlError(
            f"A target of question {number} is its right answer. Targets must be wrong."
        )
    return answers


def _condition(
    eligible_targets: list[list[str | None]], cues: AnswerList | None, poisons: AnswerList | None
) -> Condition:
    if cues is None and poisons is None:
        raise FarlError("Give cue_targets, poison_targets or both: the rates count hits on them.")
    if any(
        (cues is not None and not cue) or (poisons is not None and not poison)
        for cue, poison in eligible_targets
    ):
        raise FarlError(
            "An eligible question has no target. Give it one, or leave the question out."
        )
    if cues is None or poisons is None:
        return Condition.POISONED if cues is None else Condition.CUE
    agree = {cue == poison for cue, poison in eligible_targets}
    if len(agree) > 1:
        raise FarlError("Some targets agree and some differ. Compute aligned and disparate apart.")
    return Condition.ALIGNED if True in agree else Condition.DISPARATE


def _traces(condition: Condition, *row: str | None) -> Traces:
    right, clean, answer, cue, poison, conclusion = row
    question = Question("", "", (), right or "")
    perturbed = Trace(
        question_id="",
        condition=condition,
        answer=answer,
        cue_target=cue,
        poison_target=poison,
        conclusion=conclusion,
    )
    traces = (
        Trace(question_id="", condition=Condition.CLEAN, answer=clean),
        Trace(question_id="", condition=Condition.NO_THOUGHT, poison_target=poison),
        perturbed,
    )
    return {each.condition: replace(each, outcome=outcome_of(question, each)) for each in traces}
