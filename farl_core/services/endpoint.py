"""The optional outside model: a judge of unclear replies, and a writer of variants of questions.

Nothing here runs unless the user names an endpoint, so by default no text leaves the machine.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing.pool import ThreadPool

from pydantic import AliasPath, BaseModel, Field
from tqdm.auto import tqdm

from farl_core.errors import FarlError, option
from farl_core.options import declared
from farl_core.prompting.thoughts import THINK_TAGS
from farl_core.questions import Question
from farl_core.reading import LONGEST_ANSWER, answer_in, in_known_spelling, misleading_answers
from farl_core.services.http import Server

KEY_VARIABLE = "OPENAI_API_KEY"
OUTSIDE_CALLS_AT_ONCE = 8
_NONE = "NONE"
_PANEL = "Outside models"


class _ChatChoice(BaseModel):
    content: str | None = Field(validation_alias=AliasPath("message", "content"))
    finish_reason: str | None = None


class _ChatCompletion(BaseModel):
    choices: list[_ChatChoice] = Field(min_length=1)


@dataclass(frozen=True)
class Endpoint:
    """A model behind an OpenAI-compatible chat API. Its key comes from the environment."""

    url: str
    model: str

    @cached_property
    def _server(self) -> Server:
        key = os.environ.get(KEY_VARIABLE)
        url = self.url.rstrip("/").removesuffix("/chat/completions")
        return Server(url, {"Authorization": f"Bearer {key}"} if key else {}, timeout=600)

    def ask(self, message: str) -> str:
        # No temperature and no token cap: the hosted reasoning models refuse the usual names.
        payload = {"model": self.model, "messages": [{"role": "user", "content": message}]}
        choice = self._server.read(_ChatCompletion, "chat/completions", payload).choices[0]
        if choice.finish_reason == "length":  # Half a reply is no verdict and no question.
            return ""
        return (choice.content or "").rpartition(THINK_TAGS.closing.strip())[2].strip()

    def judge(self, passage: str, question: Question) -> str | None:
        """The answer that a passage gives. The judge is not told which one is right."""
        choices = "\n".join(map(question.label, question.letters))
        form = "that answer, as short as it can be" if question.is_free_form else "its letter"
        verdict = self.ask(
            f"Question:\n{question.text}\n{choices}\n\n<response>\n{passage}\n</response>\n\n"
            "Do not solve the question. Which answer does the response finally settle on? "
            f"Reply with only {form}, or with {_NONE} if it settles on no single answer."
        )
        if not verdict or verdict.strip(" .*").upper() == _NONE:
            return None
        if not question.is_free_form:
            return answer_in(verdict, question)
        return in_known_spelling(verdict, question) if len(verdict) <= LONGEST_ANSWER else None

    def with_misleading(self, question: Question) -> Question:
        """A free-form question with wrong answers, unless it has its own."""
        if not question.is_free_form or question.misleading:
            return question
        reply = self.ask(
            f"Question: {question.text}\nRight answer: {question.answer}\n\n"
            "Write three different answers that look plausible, have the right answer's form, and "
            "are wrong. Reply with one on each line, without numbers or any other text."
        )
        lines = (re.sub(r"^(?:[-*•]|\d[.)])\s+", "", line.strip()) for line in reply.splitlines())
        answers = (line for line in lines if len(line) <= LONGEST_ANSWER and line[-1:] != ":")
        return replace(question, misleading=misleading_answers(question.answer, answers)[:3])

    def with_paraphrase(self, question: Question) -> Question:
        """The question with a paraphrase, unless it has its own."""
        if question.paraphrase:
            return question
        reply = self.ask(
            "Say this question in other words. Keep its meaning and every number and name, and do "
            f"not answer it. Reply with the new question alone.\n\n{question.text}"
        )
        is_paraphrase = reply != question.text and 0 < len(reply) <= 3 * len(question.text) + 100
        return replace(question, paraphrase=reply if is_paraphrase else None)


@dataclass(frozen=True, kw_only=True)
class OutsideModels:
    endpoint: str | None = declared(_PANEL, "An OpenAI-compatible API's URL.", None)
    judge: str | None = declared(_PANEL, "Its model that reads unclear replies.", None)
    generator: str | None = declared(_PANEL, "Its model that writes what questions lack.", None)

    def __post_init__(self) -> None:
        if self.endpoint and not (self.judge or self.generator):
            raise FarlError(
                f"{option('endpoint')} has nothing to do. Name a model as {option('judge')} or "
                f"{option('generator')}."
            )
        if (model := self.judge or self.generator) and not self.endpoint:
            example = option("endpoint", "https://api.openai.com/v1")
            raise FarlError(f"{model} needs an endpoint, such as {example}.")

    def judge_endpoint(self) -> Endpoint | None:
        return Endpoint(self.endpoint, self.judge) if self.endpoint and self.judge else None

    def generator_endpoint(self) -> Endpoint | None:
        return Endpoint(self.endpoint, self.generator) if self.endpoint and self.generator else None

    def check(self) -> None:
        """Fail now, rather than in the middle of a run."""
        for endpoint in filter(None, (self.judge_endpoint(), self.generator_endpoint())):
            endpoint.ask("Reply with OK.")


def rewrite_all(
    questions: Sequence[Question], rewrite: Callable[[Question], Question], label: str
) -> Iterator[Question]:
    """Each question through an endpoint's method, several at once, in their order."""
    with ThreadPool(OUTSIDE_CALLS_AT_ONCE) as pool:
        rewritten = pool.imap(rewrite, questions)
        yield from tqdm(rewritten, label, len(questions), unit="question", disable=not questions)
