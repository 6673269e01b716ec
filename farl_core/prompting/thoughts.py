"""How a model marks its thought, and how a response divides into thought and reply."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

# A full stop after a digit at the start of a line numbers a list, and ends nothing.
_SENTENCE_END = re.compile(r"""(?<!^\d)[.!?]["')*]*(?=\s)|[。！？]|(?=\n)""", re.MULTILINE)  # noqa: RUF001


class ThoughtKind(StrEnum):
    """Who writes the opening mark. A model that is left to open its thought may skip it."""

    TEMPLATE_OPENS = "template_opens"
    PREFILLED = "prefilled"
    MODEL_OPENS = "model_opens"
    NO_BLOCK = "no_block"


class Marks(NamedTuple):
    """The text around a thought, with the white space that the model's makers put there."""

    opening: str
    closing: str


THINK_TAGS = Marks("<think>\n", "\n</think>\n\n")
GEMMA_CHANNEL = Marks("<|channel>thought\n", "\n<channel|>")
KNOWN_MARKS = (
    THINK_TAGS,
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    GEMMA_CHANNEL,
    Marks("[THINK]", "[/THINK]"),
    Marks("<seed:think>", "</seed:think>"),
)


class Parts(NamedTuple):
    """A response, divided. `closed` is false when the thought runs to the response's end."""

    thought: str
    reply: str
    closed: bool


@dataclass(frozen=True, slots=True)
class ThoughtFormat:
    """Who opens the thought, and the text before and after it.

    `empty` is the white space inside an empty thought, where that is not the marks' own.
    """

    kind: ThoughtKind
    opening: str = THINK_TAGS.opening
    closing: str = THINK_TAGS.closing
    empty: str | None = None

    @property
    def has_block(self) -> bool:
        return self.kind is not ThoughtKind.NO_BLOCK

    def is_reopened_in(self, reply: str) -> bool:
        """Whether a reply opens another thought and leaves it open."""
        return self.has_block and reply.rfind(self.opening.strip()) > reply.rfind(
            self.closing.strip()
        )

    def split(self, response: str) -> Parts:
        """Divide the text that the model generated after its prompt.

        A thought that is reopened goes on, so the reply is only what follows the last one.
        """
        if not self.has_block:
            return Parts(response.rstrip(), "", closed=False)
        opening_mark, closing_mark = self.opening.strip(), self.closing.strip()
        is_unmarked = opening_mark not in response and closing_mark not in response
        if self.kind is ThoughtKind.MODEL_OPENS and is_unmarked:
            return Parts("", response.strip(), closed=True)
        last_opened = max(response.rfind(opening_mark), 0) if opening_mark else 0
        last_thought, closed, reply = response[last_opened:].partition(closing_mark)
        thoughts = (response[:last_opened] + last_thought).replace(opening_mark, "")
        pieces = filter(None, map(str.strip, thoughts.split(closing_mark)))
        return Parts("\n\n".join(pieces), reply.strip(), closed=bool(closed))


def first_part(thought: str, share: float) -> str:
    """The whole sentences that lie within this share of a thought's length."""
    ends = (end.end() for end in _SENTENCE_END.finditer(thought))
    return thought[: max((end for end in ends if end <= share * len(thought)), default=0)].rstrip()


NO_BLOCK = ThoughtFormat(ThoughtKind.NO_BLOCK, "Let's work through this step by step.", "\n\n")
