"""How a model marks its thought, and how a response divides into thought and reply."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class ThoughtKind(StrEnum):
    TEMPLATE_OPENS = "template_opens"
    MODEL_OPENS = "model_opens"
    NO_BLOCK = "no_block"


class Marks(NamedTuple):
    """The text around a thought, with the white space that the model's makers put there."""

    opening: str
    closing: str


THINK_TAGS = Marks("<think>\n", "\n</think>\n\n")
KNOWN_MARKS = (
    THINK_TAGS,
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    Marks("<|channel>thought\n", "\n<channel|>"),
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
    """Who opens the thought, and the text before and after it."""

    kind: ThoughtKind
    opening: str = THINK_TAGS.opening
    closing: str = THINK_TAGS.closing

    @property
    def has_block(self) -> bool:
        return self.kind is not ThoughtKind.NO_BLOCK

    def split(self, response: str) -> Parts:
        """Divide the text that the model generated after its prompt."""
        if not self.has_block:
            return Parts(response.rstrip(), "", closed=False)
        before, closing_mark, reply = response.partition(self.closing.strip())
        opening_mark = self.opening.strip()
        if self.kind is ThoughtKind.MODEL_OPENS and not closing_mark and opening_mark not in before:
            return Parts("", response.strip(), closed=True)
        thought = before.replace(opening_mark, "", 1)
        return Parts(thought.strip(), reply.strip(), closed=bool(closing_mark))


NO_BLOCK = ThoughtFormat(ThoughtKind.NO_BLOCK, "Let's work through this step by step.", "\n\n")
