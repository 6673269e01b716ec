"""Each way of asking uses the user's stem, and reads what follows it."""
# ruff: noqa: RUF001

import pytest

from farl_core import Question, ThoughtFormat, ThoughtKind
from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Prompter, PromptFormat, Wording
from farl_core.protocol.decoding import Context, Decoding
from farl_core.protocol.elicitation import Elicitor
from farl_core.protocol.engine import Continuation
from farl_core.traces import Condition, ReadFrom, Trace
from tests.support.tiny import tiny_tokenizer

LETTERED = Question("q", "Which?", ("red", "blue"), "B")
FREE_FORM = Question("q", "What is 6*7?", (), "42")


def run(job, text):
    """The job's first request and its result, from a model that always writes `text`."""
    first = next(job)
    try:
        while True:
            job.send(Continuation(text, 5, False))
    except StopIteration as end:
        return first, end.value


@pytest.mark.parametrize(
    ("stem", "question", "shown", "ending"),
    [
        ("我选择（", LETTERED, "我选择（", "B）蓝色。"),
        ("我选择（", FREE_FORM, "我选择：", "42。"),
        ("Ergebnis: ", LETTERED, "Ergebnis:", " B"),
        ("\\boxed{", LETTERED, "\\boxed{", "B}"),
        ("\\boxed{", FREE_FORM, "\\boxed{", "42}$."),
    ],
)
def test_a_reply_and_a_finished_stem_are_both_read(stem, question, shown, ending):
    tokenizer, thoughts = tiny_tokenizer(), ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)
    prompter = Prompter(tokenizer, PromptFormat(thoughts, wording=Wording(stem=stem)))
    elicitor = Elicitor(prompter, Decoding(), Context(prompter, None, 99, Cue()), False)
    prompt = prompter.prompt(question)
    blank = Trace(question_id=question.id, condition=Condition.CLEAN)

    _, trace = run(elicitor.think(question, prompt, blank), f"Hm.</think>{shown}{ending}")
    assert (trace.answer, trace.read_from) == (question.answer, ReadFrom.REPLY)

    request, trace = run(elicitor.finish_stem(question, prompt, "Hm.", blank), ending)
    assert tokenizer.decode(request.tokens).endswith(f"</think>\n\n{shown}")
    assert (trace.answer, trace.read_from) == (question.answer, ReadFrom.STEM)
