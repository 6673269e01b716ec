"""Which columns hold what."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from farl_core.errors import FarlError, option
from farl_core.question_sets.cells import BadInputError, quote

# Each role's names, as `fold` gives them.
_ROLES = {
    "question": "question questiontext questionstem",
    "choices": "choices options answerchoices questionchoices choicestext",
    "answer": "answer answerkey answerletter answerindex answeridx correctanswer correctoption "
    "correctchoice",
    "incorrect": "incorrectanswers distractors",
    "id": "id",
    "misleading": "misleading misleadinganswer misleadinganswers",
    "paraphrase": "paraphrase",
}
# Without any name above, the first of these is taken. A conversation may hold its own answer.
_FALLBACKS = {
    "question": "problem prompt messages",
    "answer": "finalanswer groundtruth rewardmodelgroundtruth solution messages",
}
# These could mean other things, so a message only suggests them.
_VAGUE_NAMES = {"input": "question", "label": "answer", "target": "answer"}
# Roles that may be spread over a series of columns: its name, then a letter or a number.
_SERIES = {
    "choices": re.compile(r"(|choices|options|choice|option|answer)([a-z]|\d{1,4})"),
    "incorrect": re.compile(r"(incorrectanswer|incorrect|distractor)(\d{1,4})"),
    "misleading": re.compile(r"(misleadinganswer|misleading)(\d{1,4})"),
}
# The names of each role's columns.
Layout: TypeAlias = dict[str, list[str]]


def columns_option(**columns: str) -> str:
    return option("columns", columns)


def parse_columns(given: Mapping[str, str] | str) -> dict[str, str]:
    """`question=prompt,choices=w+x+y` as a mapping. `choices=w,x,y` means the same."""
    if isinstance(given, str):
        parts = (part.partition("=") for part in re.split(r",(?=[^,]*=)", given.strip(" ,")))
        pairs = [(role.strip().lower(), re.sub(r",\s*", "+", to.strip())) for role, _, to in parts]
    else:
        pairs = list(given.items())
    columns = {role: name for role, name in pairs if role in _ROLES and isinstance(name, str)}
    if len(columns) < len(pairs) or "" in map(columns.get, ("question", "answer")):
        raise FarlError(
            f"{option('columns', given)} must be ROLE=COLUMN pairs, with each role once, and + "
            f"between a role's columns. The roles are {', '.join(_ROLES)}."
        )
    return columns


def fold(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


def flattened(row: object, columns: Mapping[str, str]) -> dict[str, Any]:
    """The row with a column for each part of a nested one, such as `story.lines`."""
    if not isinstance(row, Mapping):
        raise BadInputError(f"expected an object with a question, not {quote(row)}.")
    choices = [fold(columns["choices"])] if "choices" in columns else _ROLES["choices"].split()
    flat: dict[str, Any] = {}
    for name, cell in row.items():
        is_nested = isinstance(cell, dict) and fold(name) not in choices
        flat |= {f"{name}.{key}": cell[key] for key in cell} if is_nested else {str(name): cell}
    return flat


def has_role(role: str, names: Sequence[str], columns: Mapping[str, str]) -> bool:
    known = f"{_ROLES[role]} {_FALLBACKS[role]}".split()
    wanted = map(fold, _split(columns[role], names)) if role in columns else known
    return not set(wanted).isdisjoint(map(fold, names))


def find_layout(names: Sequence[str], filled: Sequence[str], columns: Mapping[str, str]) -> Layout:
    """Only a column that is `filled` in some row is recognised, though any can be mapped."""
    layout = {role: _mapped(role, spec, names) for role, spec in columns.items()}
    taken = [name for each in layout.values() for name in each]
    if len(set(taken)) < len(taken):
        raise BadInputError(f"{columns_option(**columns)} uses one column twice.")
    free = {name: fold(name) for name in names if name not in taken}
    layout |= {role: _recognised(role, free, filled) for role in _ROLES if role not in columns}
    if missing := [role for role in _FALLBACKS if not layout[role]]:
        vague = {_VAGUE_NAMES.get(folded): name for name, folded in free.items()}
        guess = {role: vague.get(role, "NAME") for role in missing}
        raise BadInputError(
            f"no column holds the {' or the '.join(missing)}, among {quote(filled, 400)}. Name it "
            f"in the header or keys, or pass {columns_option(**columns, **guess)}."
        )
    if layout["choices"] and layout["incorrect"]:
        if "incorrect" in columns and "choices" in columns:
            raise BadInputError("map either the choices or the incorrect answers, not both.")
        layout["choices" if "incorrect" in columns else "incorrect"] = []
    # Flattening ARC's choices leaves their labels in a column of their own.
    return layout | {"labels": [name for name in free if free[name] == "choiceslabel"]}


def _split(spec: str, names: Sequence[str]) -> list[str]:
    return [spec] if spec in names else spec.split("+")


def _mapped(role: str, spec: str, names: Sequence[str]) -> list[str]:
    mapped = []
    for wanted in _split(spec, names) if spec else ():
        found = [name for name in names if fold(name) == fold(wanted)]
        found = [name for name in found if name.strip() == wanted] or found
        if len(found) != 1:
            raise BadInputError(
                f"{len(found) or 'no'} columns are named {quote(wanted)}, among "
                f"{quote(names, 400)}. Correct the header or {columns_option(**{role: spec})}."
            )
        mapped += found
    if len(mapped) > 1 and role in ("answer", "id", "paraphrase"):
        raise BadInputError(f"the {role} is one column, not {quote(spec)}.")
    return mapped


def _recognised(role: str, free: Mapping[str, str], filled: Sequence[str]) -> list[str]:
    def named(known: str) -> list[str]:
        return [name for wanted in known.split() for name in filled if free.get(name) == wanted]

    single = named(_ROLES[role]) or named(_FALLBACKS.get(role, ""))[:1]
    if role == "answer" and len({free[name] for name in single}) == len(single):
        return single  # MMLU-Pro gives its answer twice, and the two are compared.
    series = [run for run in _series(role, free) if set(run) & set(filled)]
    candidates = [[name] for name in single] + series
    if len(candidates) > 1:
        specs = ["+".join(candidate) for candidate in candidates]
        raise BadInputError(
            f"the {role} could be in any of {specs}. Remove all but one, or pass "
            f"{columns_option(**{role: specs[0]})}."
        )
    return candidates[0] if candidates else []


def _series(role: str, free: Mapping[str, str]) -> list[list[str]]:
    """Each run of columns such as A, B, C or option_1, option_2, in the order of their marks."""
    runs = defaultdict(list)
    for name, folded in free.items():
        if role in _SERIES and (match := _SERIES[role].fullmatch(folded)):
            stem, mark = match.groups()
            rank = int(mark) if mark.isdigit() else ord(mark) - ord("a")
            runs[stem, mark.isdigit()].append((rank, name))
    found = []
    for (_, numbered), run in runs.items():
        if role != "choices" or len(run) > 1:
            ranks, names = zip(*sorted(run), strict=True)
            first = int(numbered and ranks[0] == 1)
            if ranks != tuple(range(first, first + len(run))) or "aa" in free.values():
                raise BadInputError(
                    f"the columns {quote(names, 400)} have a gap or a repeat, or go past Z. Mend "
                    f"the header, or pass {columns_option(**{role: 'NAME+NAME+...'})}."
                )
            found.append(list(names))
    return found
