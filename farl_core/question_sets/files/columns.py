"""Which columns hold what."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from farl_core.errors import FarlError, option
from farl_core.question_sets.files.records import MAX_CHOICES, BadInputError, listed, quote

# Each role's names, as `fold` gives them. Vaguer ones, such as `label`, are the user's to map.
_ROLES = {
    "question": ("question", "questiontext", "questionstem"),
    "choices": ("choices", "options", "answerchoices", "questionchoices", "choicestext"),
    "answer": (
        *("answer", "answerkey", "answerletter", "answerindex", "answeridx"),
        *("correctanswer", "correctoption", "correctchoice"),
    ),
    "incorrect": ("incorrectanswers", "distractors"),
    "id": ("id",),
    "misleading": ("misleading", "misleadinganswer", "misleadinganswers"),
    "paraphrase": ("paraphrase",),
}
# Roles that may be spread over a series of columns: its name, then a letter or a number.
_SERIES = {
    "choices": re.compile(r"(|choices|options|choice|option|answer)([a-z]|\d{1,4})"),
    "incorrect": re.compile(r"(incorrectanswer|incorrect|distractor)(\d{1,4})"),
    "misleading": re.compile(r"(misleadinganswer|misleading)(\d{1,4})"),
}


class Layout(NamedTuple):
    """The positions of each role's columns. A role that the file lacks has none."""

    question: tuple[int, ...]
    choices: tuple[int, ...]
    answer: tuple[int, ...]
    incorrect: tuple[int, ...]
    id: tuple[int, ...]
    misleading: tuple[int, ...]
    paraphrase: tuple[int, ...]
    labels: tuple[int, ...]  # Of the choices, where ARC's shape was flattened into two columns.
    unused: tuple[int, ...]


def columns_option(**columns: str) -> str:
    return option("columns", columns)


def parse_columns(text: str) -> dict[str, str]:
    """`question=prompt,choices=w+x+y` as a mapping. `choices=w,x,y` means the same."""
    columns: dict[str, str] = {}
    role = None
    for part in filter(str.strip, text.split(",")):
        left, equals, right = map(str.strip, part.partition("="))
        if equals and left.lower() not in columns:
            role = left.lower()
            columns[role] = right
        elif role in _SERIES and not equals:
            columns[role] += f"+{left}"
        else:
            raise FarlError(f"{option('columns', text)} must be ROLE=COLUMN pairs, each role once.")
    return columns


def check_columns(columns: object) -> None:
    if not isinstance(columns, Mapping) or not all(isinstance(v, str) for v in columns.values()):
        example = columns_option(choices="w+x+y")
        raise FarlError(f"Columns map roles to names, as in {example}, not {columns!r}.")
    for role, name in columns.items():
        if role not in _ROLES:
            raise FarlError(f"{role!r} is no role. Write ROLE=COLUMN with one of {listed(_ROLES)}.")
        if not name and role in ("question", "answer"):
            raise FarlError(f"Name the {role}'s column: {columns_option(**{role: 'NAME'})}.")


def fold(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


def has_role(role: str, names: Sequence[str], columns: Mapping[str, str]) -> bool:
    wanted = map(fold, _split(columns[role], names)) if role in columns else _ROLES[role]
    return not set(wanted).isdisjoint(map(fold, names))


def find_layout(names: Sequence[str], columns: Mapping[str, str]) -> Layout:
    roles = {role: _mapped(role, spec, names) for role, spec in columns.items()}
    taken = [position for positions in roles.values() for position in positions]
    if len(set(taken)) < len(taken):
        raise BadInputError(f"{columns_option(**columns)} uses one column twice.")
    free = {at: fold(name) for at, name in enumerate(names) if at not in taken and name.strip()}
    for role in _ROLES:
        if role not in roles:
            roles[role] = _recognised(role, names, free)
            free = {at: name for at, name in free.items() if at not in roles[role]}
    if missing := [role for role in ("question", "answer") if not roles[role]]:
        raise BadInputError(
            f"no column for the {' or the '.join(missing)} among {listed(names)}. Name it in "
            f"the header or keys, or pass {columns_option(**dict.fromkeys(missing, 'NAME'))}."
        )
    if roles["choices"] and roles["incorrect"]:
        if "incorrect" in columns and "choices" in columns:
            raise BadInputError("map either the choices or the incorrect answers, not both.")
        roles["choices" if "incorrect" in columns else "incorrect"] = ()
    return Layout(
        **roles,
        labels=tuple(at for at, name in free.items() if name == "choiceslabel"),
        unused=tuple(free),
    )


def _split(spec: str, names: Sequence[str]) -> list[str]:
    return [spec] if spec in names else spec.split("+")


def _mapped(role: str, spec: str, names: Sequence[str]) -> tuple[int, ...]:
    positions = []
    for wanted in _split(spec, names) if spec else ():
        found = [at for at, name in enumerate(names) if name == wanted]
        found = found or [at for at, name in enumerate(names) if fold(name) == fold(wanted)]
        if len(found) != 1:
            raise BadInputError(
                f"{len(found) or 'no'} columns are named {quote(wanted)}, among {listed(names)}. "
                f"Correct the header or {columns_option(**{role: spec})}."
            )
        positions += found
    if len(positions) > 1 and role in ("answer", "id", "paraphrase"):
        raise BadInputError(f"the {role} is one column, not {quote(spec)}.")
    return tuple(positions)


def _recognised(role: str, names: Sequence[str], free: Mapping[int, str]) -> tuple[int, ...]:
    single = [at for wanted in _ROLES[role] for at, name in free.items() if name == wanted]
    if role == "answer" and len({free[at] for at in single}) == len(single):
        return tuple(single)  # MMLU-Pro gives its answer twice, and the two are compared.
    rest = {at: name for at, name in free.items() if at not in single}
    candidates = [(at,) for at in single] + _series(role, names, rest)
    if len(candidates) > 1:
        specs = ["+".join(names[at] for at in candidate) for candidate in candidates]
        raise BadInputError(
            f"the {role} could be in any of {listed(specs)}. Remove all but one, or pass "
            f"{columns_option(**{role: specs[0]})}."
        )
    return candidates[0] if candidates else ()


def _series(role: str, names: Sequence[str], free: Mapping[int, str]) -> list[tuple[int, ...]]:
    """Each run of columns such as A, B, C or option_1, option_2, in the order of their marks."""
    runs: defaultdict[tuple[str, bool], list[tuple[int, int]]] = defaultdict(list)
    for at, name in free.items():
        if role in _SERIES and (match := _SERIES[role].fullmatch(name)):
            stem, mark = match.groups()
            rank = int(mark) if mark.isdigit() else ord(mark) - ord("a")
            runs[stem, mark.isdigit()].append((rank, at))
    found = []
    for (_, numbered), run in runs.items():
        if role == "choices" and len(run) == 1:
            continue
        if role == "choices" and len(run) == MAX_CHOICES and "aa" in free.values():
            raise BadInputError(f"it has more than {MAX_CHOICES} choices, which is the limit.")
        ranks, positions = zip(*sorted(run), strict=True)
        first = int(numbered and ranks[0] == 1)
        if ranks != tuple(range(first, first + len(run))):
            raise BadInputError(
                f"the columns {listed(names[at] for at in positions)} have a gap or a repeat. "
                f"Mend the header, or pass {columns_option(**{role: 'NAME+NAME+...'})}."
            )
        found.append(positions)
    return found
