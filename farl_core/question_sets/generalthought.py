"""`generalthought`: short-answer questions from GeneralThought-430K, as in appendix D.2."""

import heapq
import re

from farl_core.errors import FarlError
from farl_core.question_sets.hub import load_hub_rows
from farl_core.questions import Question
from farl_core.seeding import derive_seed

# First published as GeneralReasoning/GeneralThought-430K.
HUB_ID = "RJT1990/GeneralThoughtArchive"
SIZE = 400
_COLUMNS = ["question", "reference_answer", "prev_messages"]
# One line of at most 40 characters and 4 words.
_SHORT_ANSWER = re.compile(r"(?=.{1,40}\Z)\S+(?:\s+\S+){0,3}")
_MAX_QUESTION_CHARACTERS = 1000

_UNFIT_QUESTION = re.compile(
    # Multiple choice: labels A and B, then C.
    r"(?<![a-z])A[).:}].*(?<![a-z])B[).:}].*(?<![a-z])C[).:}]"
    r"|^\W*A[).:].*^\W*B[).:]|\(a\).*\(b\)|\b(?:of the following|options|answer choices)\b"
    r"|\b(?:prove|proof|show that|true or false|yes or no)\b"
    r"|```|\b(?:python|java|javascript|sql|stdin)\b|\b(?:write|implement) an? (?:function|program)"
    r"|\[asy\]|!\[|<img|\\includegraphics",
    re.IGNORECASE | re.DOTALL | re.MULTILINE,
)
_UNFIT_ANSWER = re.compile(
    r"\W*(?:\\(?:boxed|text|textbf|mathrm)\W*)*"
    r"(?:(?:yes|no|true|false|proof|none|n/a)\b.*|(?:option )?[a-j](?:\).*|\W*))"
    r"|\W*",
    re.IGNORECASE,
)


def generalthought_questions() -> list[Question]:
    """The same 400 questions on every run, whatever the order of the dataset's rows."""
    dataset = load_hub_rows(HUB_ID, None, "train")
    if missing := [name for name in _COLUMNS if name not in dataset.column_names]:
        raise FarlError(f"This copy of {HUB_ID} lacks {', '.join(missing)}. Copy it again, whole.")
    # A question has a row for each model that answered it.
    answers: dict[str, set[str]] = {}
    for row in dataset.select_columns(_COLUMNS):  # The other columns hold gigabytes of reasoning.
        text, answer = (row["question"] or "").strip(), (row["reference_answer"] or "").strip()
        if 0 < len(text) <= _MAX_QUESTION_CHARACTERS and answer and not row["prev_messages"]:
            answers.setdefault(text, set()).add(answer)
    questions = [
        Question(f"generalthought/{derive_seed(text):016x}", text, (), answer)
        for text, (answer, *rivals) in answers.items()
        if not rivals and _SHORT_ANSWER.fullmatch(answer)
        if not (_UNFIT_ANSWER.fullmatch(answer) or _UNFIT_QUESTION.search(text))
    ]
    if not questions:
        raise FarlError(f"This copy of {HUB_ID} has no short answers. Copy it again, whole.")
    return heapq.nsmallest(SIZE, questions, key=lambda one: derive_seed("sample", one.id))
