"""The named question sets, and the fixed order in which any set is taken."""

import random
from collections.abc import Iterable, Iterator, Mapping
from string import ascii_uppercase
from typing import Any

from farl_core.errors import FarlError, option
from farl_core.question_sets import chains
from farl_core.question_sets.files import is_question_file, read_question_file
from farl_core.question_sets.generalthought import generalthought_questions
from farl_core.question_sets.hub import load_hub_rows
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


def is_gated(source: str) -> bool:
    """GPQA's authors ask that its text not be published. A file, hub id or task may hold it too."""
    return "gpqa" in source.lower()


def resolve_split(name: str | Iterable[Any], split: str | None) -> str:
    """The split that `split` means for this set. Both names are checked."""
    if not isinstance(name, str) or is_question_file(name):
        return split or "default"
    if name not in SPLITS:
        raise FarlError(
            f"Unknown question set {name!r}. Give a file's path, or one of: {', '.join(SPLITS)}."
        )
    if split is not None and split not in SPLITS[name]:
        raise FarlError(f"{name} has no split {split!r}. Choose from: {', '.join(SPLITS[name])}.")
    return split or SPLITS[name][0]


def load_questions(
    name: str | Iterable[Any],
    split: str | None = None,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    answer_format: str | None = None,
) -> list[Question]:
    """A set's questions in its one fixed shuffled order, so that any limit is a fair sample.

    `name` may be a file or a hub id, which `columns` and `answer_format` help to read.
    """
    return in_fixed_order(sample_in_source_order(name, split, limit, columns, answer_format))


def sample_in_source_order(
    name: str | Iterable[Any],
    split: str | None,
    limit: int | None,
    columns: Mapping[str, str] | None,
    answer_format: str | None,
) -> list[Question]:
    """The questions that `load_questions` takes, in the order that their source has them."""
    asked_split, split = split, resolve_split(name, split)
    if limit is not None and limit < 1:
        raise FarlError(f"A limit of {limit} leaves no questions. Give 1 or more, or no limit.")
    questions: Iterable[Question]
    if not isinstance(name, str) or is_question_file(name):
        questions = read_question_file(
            name, split=asked_split, columns=columns, answer_format=answer_format
        )
    elif columns or answer_format:
        raise FarlError(
            f"{option('columns')} and {option('answer_format')} describe a file, and {name!r} is "
            "a named set. Leave them out."
        )
    elif name == "generalthought":
        questions = generalthought_questions()
    elif name in MMLU_GROUPS:
        questions = _mmlu(MMLU_GROUPS[name].split(), split)
    elif name in ARC_CONFIGS:
        questions = _arc(name, split)
    elif name == "gpqa":
        questions = _gpqa(_GPQA_CONFIGS[split])
    else:
        questions = (chain.question() for chain in chains.split_chains(split))
    questions = list(questions)
    if limit is None:
        return questions
    taken = set(in_fixed_order(questions)[:limit])
    return [question for question in questions if question in taken]


def in_fixed_order(questions: Iterable[Question]) -> list[Question]:
    return sorted(questions, key=lambda question: derive_seed("order", question.id))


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
