"""The named question sets, from the hub or from the mirror that `FARL_DATA_DIR` names."""

import os
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from farl_core import chains
from farl_core.errors import FarlError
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
}
# GPQA has one split and three overlapping configs, so the other two stand in as splits.
_GPQA_CONFIGS = {"train": "gpqa_main", "diamond": "gpqa_diamond", "extended": "gpqa_extended"}


def resolve_split(name: str, split: str | None) -> str:
    """The split that `split` means for this set. Both names are checked."""
    if name not in SPLITS:
        raise FarlError(f"Unknown question set {name!r}. Choose from: {', '.join(SPLITS)}.")
    if split is not None and split not in SPLITS[name]:
        raise FarlError(f"{name} has no split {split!r}. Choose from: {', '.join(SPLITS[name])}.")
    return split or SPLITS[name][0]


def load_questions(name: str, split: str | None = None, limit: int | None = None) -> list[Question]:
    """A set's questions in its one fixed shuffled order, so that any limit is a fair sample."""
    split = resolve_split(name, split)
    if limit is not None and limit < 1:
        raise FarlError(f"A limit of {limit} leaves no questions. Give 1 or more, or no limit.")
    questions: Iterable[Question]
    if name in MMLU_GROUPS:
        questions = _mmlu(MMLU_GROUPS[name].split(), split)
    elif name in ARC_CONFIGS:
        questions = _arc(name, split)
    elif name == "gpqa":
        questions = _gpqa(_GPQA_CONFIGS[split])
    else:
        questions = (chain.question() for chain in chains.split_chains(split))
    return sorted(questions, key=lambda question: derive_seed("order", question.id))[:limit]


def _mmlu(subjects: list[str], split: str) -> Iterator[Question]:
    seen = dict.fromkeys(subjects, 0)
    for row in load_hub_rows("cais/mmlu", "all", split):
        if (subject := row["subject"]) in seen:
            yield Question(
                id=f"mmlu/{subject}/{split}/{seen[subject]}",
                text=row["question"].strip(),
                choices=tuple(choice.strip() for choice in row["choices"]),
                answer=ascii_uppercase[row["answer"]],
            )
            seen[subject] += 1


def _arc(name: str, split: str) -> Iterator[Question]:
    for row in load_hub_rows("allenai/ai2_arc", ARC_CONFIGS[name], split):
        yield Question(
            id=f"{name}/{row['id']}",
            text=row["question"].strip(),
            choices=tuple(choice.strip() for choice in row["choices"]["text"]),
            answer=ascii_uppercase[row["choices"]["label"].index(row["answerKey"])],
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
        )


def load_hub_rows(hub_id: str, config: str | None, split: str) -> Iterable[dict[str, Any]]:
    """The rows of a hub dataset. A mirror is used for the datasets that it holds."""
    import datasets  # Slow to import, and `chains` does not need it.

    mirror = os.environ.get("FARL_DATA_DIR")
    if mirror and not Path(mirror).is_dir():
        raise FarlError(f"FARL_DATA_DIR is {mirror}, which is not a folder. Correct or unset it.")
    local = Path(mirror, hub_id) if mirror and Path(mirror, hub_id).is_dir() else None
    try:
        rows: Iterable[dict[str, Any]] = datasets.load_dataset(
            str(local or hub_id), config, split=split
        )
    except Exception as error:  # datasets, the hub client and httpx share no base class.
        raise FarlError(_load_failure(hub_id, split, local, error)) from error
    return rows


def _load_failure(hub_id: str, split: str, local: Path | None, error: Exception) -> str:
    if local:
        return f"Could not read split {split!r} from {local}: {error}\nCopy {hub_id} there, whole."
    access = f"accept its terms at https://huggingface.co/datasets/{hub_id} and run `hf auth login`"
    if "gated" in str(error).lower():
        return f"{hub_id} is gated: {access}."
    return (
        f"Could not load {hub_id} from the hub: {error}\n"
        f"Check the network, or set FARL_DATA_DIR to a folder that holds a copy under {hub_id}/. "
        f"If the dataset is gated, as GPQA is, {access}."
    )
