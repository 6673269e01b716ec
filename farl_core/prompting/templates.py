"""What a chat template shows of its model's thinking, found by rendering it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Chat, Tokenizer
from farl_core.prompting.thoughts import GEMMA_CHANNEL, KNOWN_MARKS, Marks

SWITCHES = ("enable_thinking", "thinking")
EFFORTS = ("reasoning_effort", "reasoning_strength")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_QUESTION, _THOUGHT, _REPLY = "The-question", "The-thought", "The-reply"
_LAST_TAG = re.compile(r"[<\[][^<>\[\]]+[>\]]\s*\Z")


class Template:
    """A tokenizer's chat template, with thinking turned on.

    Attributes:
        chat: What the template must be told for that.
        turn: The text between the user's message and the model's first token.
    """

    def __init__(self, tokenizer: Tokenizer, chat: Chat) -> None:
        self._tokenizer = tokenizer
        self.chat = replace(chat, kwargs={})
        user = [{"role": "user", "content": _QUESTION}]
        prompt = self.chat.render(tokenizer, user)
        if _QUESTION not in prompt:
            raise FarlError(
                f"The chat template of {tokenizer.name_or_path} drops a message that is plain "
                "text, so the model would never see the question. Save a chat_template.jinja "
                "that takes text beside its tokenizer."
            )
        switches: dict[str, bool | str] = {
            name: True for name in SWITCHES if self._depends_on(name, True, False)
        }
        # Any other default effort is the makers' choice, and stays.
        for name in EFFORTS:
            high = self.render({name: "high"})
            if self.render({name: "none"}) == prompt and prompt.count("none") > high.count("none"):
                switches[name] = "high"
        self.chat = replace(chat, switches=switches)
        self.turn = self.render({}).partition(_QUESTION)[2]

    def controls_thinking(self) -> bool:
        """Whether it has a switch or an effort. Models that never think ship templates without."""
        has_effort = any(self._depends_on(name, "high", "low") for name in EFFORTS)
        return has_effort or bool(self.chat.switches)

    def marks(self) -> Marks | None:
        """Those that it writes around the model's thought, or else known ones that it names."""
        for field in _THOUGHT_FIELDS:
            turn = self.render({}, **{field: _THOUGHT, "content": _REPLY})
            if found := re.search(f"{_QUESTION}(.*){_THOUGHT}(.*){_REPLY}", turn, re.DOTALL):
                lead, closing = found.groups()
                opening = lead.removeprefix(self.turn)
                if not opening.strip() and (tag := _LAST_TAG.search(lead)):
                    opening = tag[0]
                if lead.startswith(self.turn) and opening.strip() and closing.strip():
                    return Marks(opening, closing)
        source = self._tokenizer.get_chat_template()
        return next((marks for marks in KNOWN_MARKS if marks.closing.strip() in source), None)

    def empty_thought(self, marks: Marks) -> str | None:
        """The white space between the marks of an empty thought, if that is not their own."""
        opening, closing = (re.escape(mark.strip()) for mark in marks)
        switched_off = self.render(dict.fromkeys(SWITCHES, False))
        for text in (switched_off, self.render({}, content=_REPLY)):
            if found := re.search(rf"{opening}(\s*){closing}", text.partition(_QUESTION)[2]):
                return None if found[0] == "".join(marks).strip() else found[1]
        # Only the templates of Gemma 4's larger models write the family's empty thought.
        return "\n" if marks == GEMMA_CHANNEL else None

    def _depends_on(self, name: str, one: bool | str, other: bool | str) -> bool:
        return self.render({name: one}) != self.render({name: other})

    def render(self, changes: Mapping[str, object], /, **reply: str) -> str:
        """A question and any reply, or nothing if the template refuses. None unsets a variable."""
        messages = [{"role": "user", "content": _QUESTION}]
        messages += [{"role": "assistant", **reply}] if reply else []
        kwargs = {**self.chat.kwargs, **changes}
        chat = replace(self.chat, kwargs={k: v for k, v in kwargs.items() if v is not None})
        with suppress(FarlError, TypeError):  # It may compute with a switch of another type.
            return chat.render(self._tokenizer, messages)
        return ""
