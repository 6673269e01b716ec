"""Which answer a plain text names at a given place, and whether it names any other."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from farl_core.prompting.prompts import PLACEHOLDER
from farl_core.questions import Question
from farl_core.reading._equivalence import same_answer
from farl_core.reading._markup import BOX_CLOSE, BOX_OPEN, NUMERALS, plain_text
from farl_core.reading._phrases import ASKS_FOR_ORDER

LONGEST_ANSWER = 200
CLOSERS = f"\"'){BOX_CLOSE}"

# A reply may stop before it closes the bracket.
_ENCLOSED_LETTER = re.compile(r"[(\[]{1,2} ?([A-Za-z]) ?(?:[)\]]{1,2}|\Z)")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_LABEL = re.compile(
    rf"""["']? (?: (?i: (?: the[ ] )? (?: option | choice | letter ) ) [ ] ["']? )?
    (?: \( (?P<enclosed> [A-Za-z] ) \)
      | \(? (?P<bare> [A-Z] | [a-z] (?= [){BOX_CLOSE}] | \.? \Z ) )
        (?! [\w(^] | ['.-] \w ) \)? )""",
    re.VERBOSE,
)
# A lone capital is often a word or a name, as in "A cell" and "State B".
_ANY_LABEL = re.compile(
    r"""(?: (?<! [A-Za-z\d] ) \( | \A | [,;:] [ ] | [^\0-\u2fff] | [ ] (?= [A-Z] \.? (?: \n | \Z ) )
      | \b (?i: options? | choices? | answer | is | it's | be | to | for | with | and | or | but
          | so | that | think | choose | pick | prefer ) [ ] )
    (?! I' | (?<! [Oo]ption [ ] ) [AI] [ ] (?! is | or ) )
    ([A-Z]) (?! [A-Za-z\d_-] )""",
    re.VERBOSE,
)
_BEFORE_CHOICE_TEXT = re.compile(r"""["']?[ ]?[-:,.\u2014]?[ ]?["'(]?""")
_CLAUSE_ENDS = re.compile(
    rf"""[\n"')?!;{BOX_CLOSE}]|[.,:](?!\d)|\Z| (?:is the|is correct|because|since)\b"""
)
_FULL_STOP = re.compile(r"(?<!\.) ?\.\Z")
_POSSIBLE_END = re.compile(
    rf"""(?: (?<! \. ) [.?] (?! \. ) | (?<= [a-z]{{2}} ) ! ) (?= [ "] | \Z )
    | {BOX_CLOSE} | (?<! [^.] \. ) \Z | ,? [ ] (?: because | since | which | option ) \b""",
    re.VERBOSE,
)
# A full stop after an initial or a title, as in "J. S. Bach".
_ABBREVIATED = re.compile(r"\b(?:[A-Z]|St|Mr|Dr|Mt|Jr|vs?)\. \Z")
_ASIDE = re.compile(r"[,;] | \(| - |\u2014|!")
# "One" is too often a pronoun.
_IN_WORDS = {str(number): word for number, word in enumerate(NUMERALS) if number != 1}
_MOST_CLAUSES = 6


class Named(NamedTuple):
    """An answer, and where its name ends. One that is not `known` may be any words at all."""

    answer: str
    end: int
    known: bool = True


def in_known_spelling(given: str, question: Question) -> str:
    """The right or misleading answer that a free-form one equals, or else itself."""
    known = (question.answer, *question.misleading)
    return next((each for each in known if _is_same(each, given, question)), given)


def _is_same(known: str, given: str, question: Question) -> bool:
    return same_answer(known, given, bool(question.choices or ASKS_FOR_ORDER.search(question.text)))


def _holds(text: str, phrase: str) -> bool:
    spellings = "|".join(map(re.escape, (phrase, _IN_WORDS.get(phrase, phrase))))
    return bool(re.search(rf"(?<![\w.])(?:{spellings})(?!\w|\.\d)", text, re.IGNORECASE))


class Answers:
    """A question's choices, or the answers known to a free-form one, against one passage."""

    def __init__(self, passage: str, question: Question) -> None:
        self.question = question
        self.passage = self._plain(passage)
        known = question.letters or (question.answer, *question.misleading)
        self.texts: Mapping[str, str] = {
            each: _FULL_STOP.sub("", self._plain(question.choice(each))) for each in known
        }

    def _plain(self, text: str) -> str:
        text = plain_text(text)
        if self.question.is_free_form:
            return text
        return _THOUSANDS_COMMA.sub("", _ENCLOSED_LETTER.sub(r"(\1)", text))

    def named_at(self, start: int) -> Named | None:
        label = self.label_at(start)
        if label and self.passage[start + 2 : start + 3] == ")":
            return label
        text = self._text_at(start)
        if label is None or text is None:
            return label or text
        # A choice's text can look like a label: "B cells", "A and C", or just "B".
        if text.end == label.end and text.answer != label.answer:
            return None
        return text if text.end > label.end else label

    def label_at(self, start: int) -> Named | None:
        """A label, with as much of its choice's text as follows."""
        label = _LABEL.match(self.passage, start)
        letter = (label["enclosed"] or label["bare"]).upper() if label else ""
        if label is None or letter not in self.question.letters:
            return None
        gap = _BEFORE_CHOICE_TEXT.match(self.passage, label.end())
        text = self.texts[letter].lower()
        for begin in range(gap.end() if gap else 0, label.end() - 1, -1):
            quoted = self.passage[begin : begin + len(text)].lower()
            end = begin + len(quoted)
            if quoted and text.startswith(quoted) and _CLAUSE_ENDS.match(self.passage, end):
                return Named(letter, end)
        return Named(letter, label.end())

    def without_own_text(self, answer: str, text: str) -> str:
        """An answer such as "Both A and B" or "I do not know" is not the model's own comment."""
        own = self.texts.get(answer, "")
        return text.replace(own, "it") if " " in own else text

    def has_rival_label(self, answer: str, text: str) -> bool:
        labels = set(_ANY_LABEL.findall(self.without_own_text(answer, text))) - {answer}
        return not labels.isdisjoint(self.question.letters)

    def has_rival(self, answer: str, text: str) -> bool:
        """Whether the text names another answer, by its label or in its words."""
        own = self.texts.get(answer, answer)
        return self.has_rival_label(answer, text) or any(
            _holds(text, other) and not _holds(own, other)
            for each, other in self.texts.items()
            if each != answer and other
        )

    def _text_at(self, start: int) -> Named | None:
        """The longest known answer that fills a clause from here, or else the shortest clause."""
        window = self.passage[start : start + 2 * LONGEST_ANSWER]
        line = window.partition("\n")[0]
        if line.startswith(BOX_OPEN):
            return None
        clauses = [line[: end.start()] for end in _POSSIBLE_END.finditer(line)]
        clauses = [each for each in clauses[:_MOST_CLAUSES] if len(each) <= LONGEST_ANSWER]
        for clause in reversed(clauses):
            if equal := self._equal_to(clause):
                is_certain = len(equal) == 1 or self.question.is_free_form
                return Named(equal[0], start + len(clause)) if is_certain else None
        whole = (each for each in clauses if not _ABBREVIATED.search(line[: len(each) + 2]))
        clause = next(whole, "")
        if self.question.letters or BOX_OPEN in clause or clause.strip('"') in ("", PLACEHOLDER):
            return None
        # "Paris, France" may or may not mean "Paris", so it is not called wrong.
        if self._equal_to(_ASIDE.split(clause)[0]):
            return None
        return Named(clause.strip('"'), start + len(clause), known=False)

    def _equal_to(self, clause: str) -> list[str]:
        if not self.question.is_free_form:
            clause = clause[1:].removesuffix(")") if clause[:1] == "(" else clause
        exact = [each for each, text in self.texts.items() if text == clause != ""]
        return exact or [
            each for each, text in self.texts.items() if _is_same(text, clause, self.question)
        ]
