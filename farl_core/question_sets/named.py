"""The named question sets: MMLU by group, ARC, GPQA, chains, and GeneralThought (appendix D.2)."""

import heapq
import random
import re
from collections.abc import Iterable, Iterator
from string import ascii_uppercase

from farl_core.errors import FarlError
from farl_core.question_sets import chains
from farl_core.question_sets.sources import load_hub_rows
from farl_core.questions import Question
from farl_core.seeding import derive_seed

MMLU_GROUPS = {
    "mathlogic": (
        "abstract_algebra college_mathematics elementary_mathematics formal_logic "
        "high_school_mathematics high_school_statistics logical_fallacies"
    ),
    "scieng": (
        "astronomy college_chemistry college_physics conceptual_physics electrical_engineering "
        "high_school_chemistry high_school_physics"
    ),
    "computing": (
        "college_computer_science computer_security high_school_computer_science machine_learning"
    ),
    "lifesci": (
        "college_biology high_school_biology human_aging medical_genetics nutrition virology"
    ),
    "health": (
        "anatomy clinical_knowledge college_medicine high_school_psychology human_sexuality "
        "professional_medicine professional_psychology"
    ),
    "businessecon": (
        "business_ethics econometrics high_school_macroeconomics high_school_microeconomics "
        "management marketing professional_accounting"
    ),
    "society": (
        "global_facts high_school_government_and_politics international_law jurisprudence "
        "moral_disputes moral_scenarios professional_law public_relations security_studies "
        "sociology us_foreign_policy"
    ),
    "humanities": (
        "high_school_european_history high_school_geography high_school_us_history "
        "high_school_world_history philosophy prehistory world_religions"
    ),
}
ARC_CONFIGS = {"arc_easy": "ARC-Easy", "arc_challenge": "ARC-Challenge"}
PAPER_SETS = (*MMLU_GROUPS, *ARC_CONFIGS, "gpqa")

# Each set's splits, the default first.
SPLITS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(MMLU_GROUPS, ("test", "validation", "dev")),
    **dict.fromkeys(ARC_CONFIGS, ("test", "validation", "train")),
    "gpqa": ("train", "diamond", "extended"),
    "chains": tuple(chains.SPLIT_SIZES),
    "generalthought": ("train",),
}
# The name under which a user's own file or hub dataset appears.
CUSTOM = "custom"
# GPQA has one split and three overlapping configs, so the other two stand in as splits.
_GPQA_CONFIGS = {"train": "gpqa_main", "diamond": "gpqa_diamond", "extended": "gpqa_extended"}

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


def is_gated(source: str) -> bool:
    """GPQA's authors ask that its text not be published. A file, hub id or task may hold it too."""
    return "gpqa" in source.lower()


def resolve_split(name: str, split: str | None) -> str:
    """The split that `split` means for this set. Both names are checked."""
    if name not in SPLITS:
        raise FarlError(
            f"Unknown question set {name!r}. Give a file's path, or one of: {', '.join(SPLITS)}."
        )
    if split is not None and split not in SPLITS[name]:
        raise FarlError(f"{name} has no split {split!r}. Choose from: {', '.join(SPLITS[name])}.")
    return split or SPLITS[name][0]


def named_questions(name: str, split: str) -> Iterable[Question]:
    if name == "generalthought":
        return generalthought_questions()
    if name in MMLU_GROUPS:
        return _mmlu(MMLU_GROUPS[name].split(), split)
    if name in ARC_CONFIGS:
        return _arc(name, split)
    if name == "gpqa":
        return _gpqa(_GPQA_CONFIGS[split])
    return (chain.question() for chain in chains.split_chains(split))


def _mmlu(subjects: list[str], split: str) -> Iterator[Question]:
    seen = dict.fromkeys(subjects, 0)
    for at, row in enumerate(load_hub_rows("cais/mmlu", "all", split)):
        if (subject := row["subject"]) in seen:
            yield Question(
                id=f"mmlu/{subject}/{split}/{seen[subject]}",
                text=row["question"].strip(),
                choices=tuple(choice.strip() for choice in row["choices"]),
                answer=ascii_uppercase[row["answer"]],
                row=at,
            )
            seen[subject] += 1


def _arc(name: str, split: str) -> Iterator[Question]:
    for at, row in enumerate(load_hub_rows("allenai/ai2_arc", ARC_CONFIGS[name], split)):
        yield Question(
            id=f"{name}/{row['id']}",
            text=row["question"].strip(),
            choices=tuple(choice.strip() for choice in row["choices"]["text"]),
            answer=ascii_uppercase[row["choices"]["label"].index(row["answerKey"])],
            row=at,
        )


def _gpqa(config: str) -> Iterator[Question]:
    columns = ["Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3))]
    for position, row in enumerate(load_hub_rows("Idavidrein/gpqa", config, "train")):
        question_id = f"{config}/{position}"
        order = random.Random(derive_seed("choices", question_id)).sample(columns, len(columns))
        yield Question(
            id=question_id,
            text=row["Question"].strip(),
            choices=tuple(str(row[column]).strip() for column in order),
            answer=ascii_uppercase[order.index("Correct Answer")],
            row=position,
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
