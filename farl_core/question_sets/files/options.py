"""The two options that settle how a file is read, and how messages spell them."""

import json
from collections.abc import Mapping

from farl_core.errors import FarlError

FREE_FORM = "free-form"
CHOICE_FORMATS = ("letter", "text", "index0", "index1")
ANSWER_FORMATS = (*CHOICE_FORMATS, FREE_FORM)
ROLES = ("question", "choices", "answer", "incorrect", "id", "misleading", "paraphrase")


def parse_columns(text: str) -> dict[str, str]:
    """`question=prompt,choices=w+x+y` as a mapping. `choices=w,x,y` means the same."""
    columns: dict[str, str] = {}
    role = None
    for part in filter(str.strip, text.split(",")):
        left, equals, right = map(str.strip, part.partition("="))
        if equals and left.lower() not in columns:
            role = left.lower()
            columns[role] = right
        elif role in ("choices", "incorrect", "misleading") and not equals:
            columns[role] += f"+{left}"
        else:
            raise FarlError(
                "--columns takes ROLE=COLUMN pairs, each role once, such as "
                f"question=prompt,answer=label, not {text!r}."
            )
    check_options(columns, None)
    return columns


def check_options(columns: object, answer_format: object) -> None:
    """lm-eval's metadata may hold any JSON, so the types are checked too."""
    if answer_format is not None and answer_format not in ANSWER_FORMATS:
        raise FarlError(
            f"Unknown answer format {answer_format!r}. Choose from: {', '.join(ANSWER_FORMATS)}."
        )
    if not isinstance(columns, Mapping) or not all(isinstance(v, str) for v in columns.values()):
        raise FarlError(
            f"Columns map roles to names, as in {columns_option(choices='w+x+y')}, not {columns!r}."
        )
    for role, name in columns.items():
        if role not in ROLES:
            raise FarlError(
                f"Unknown column role {role!r}. Write ROLE=COLUMN, with a role from: "
                f"{', '.join(ROLES)}."
            )
        if not name and role in ("question", "answer"):
            raise FarlError(f"Name the {role}'s column: {columns_option(**{role: 'NAME'})}.")


def columns_option(**columns: str) -> str:
    flag = ",".join(f"{role}={name}" for role, name in columns.items())
    flag = repr(flag) if " " in flag or not flag.isprintable() else flag
    return f'--columns {flag} (in lm-eval\'s --metadata, "columns": {json.dumps(columns)})'


def format_option(*formats: str) -> str:
    flags = " or ".join(f"--answer-format {name}" for name in formats)
    values = " or ".join(map(json.dumps, formats))
    return f'{flags} (in lm-eval\'s --metadata, "answer_format": {values})'
