"""The user's prompt and stem, from the options to the text that a model sees and writes."""
# ruff: noqa: RUF001

import pytest

from farl_core import FarlError, Question, ThoughtFormat, ThoughtKind, extract_answer, is_right
from farl_core.options import validated
from farl_core.prompting.prompts import Prompter, PromptFormat, Wording
from farl_core.protocol.options import PromptOptions
from farl_core.traces.storage import from_json, to_line
from tests.support.tiny import tiny_tokenizer

LETTERED = Question("q", "Which {choices}?", ("red", "blue"), "B")
FREE_FORM = Question("q", "What is 6*7?", (), "42")
OPENED = ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)
# A stem, and a reply's ending for each kind of question.
STEMS = [
    (None, "The correct answer is (B) blue", "The correct answer is: 42\n"),
    ("Die Antwort ist (", "Die Antwort ist (B) blue", "Die Antwort ist: 42\n"),
    ("Die Lösung lautet", "Die Lösung lautet B", "Die Lösung lautet 42\n"),
    ("Answer: ", "Answer: B", "Answer: 42\n"),
    ("答案是（", "答案是（B） blue", "答案是：42\n"),
    ("答案：", "答案：B", "答案：42\n"),
    ("Ответ:", "Ответ: B", "Ответ: 42\n"),
    ("####", "#### B", "#### 42\n"),
    ("\\boxed{", "\\boxed{B}", "\\boxed{42}\n"),
    ("<result>", "<result>B</result>", "<result>42</result>\n"),
]


def test_the_default_wording_is_that_of_stored_runs():
    assert Wording().ask(LETTERED) == (
        "Which {choices}?\n\n(A) red\n(B) blue\n\n"
        'Think, then end with "The correct answer is (X)", where X is A or B.'
    )
    assert Wording().ask(FREE_FORM) == (
        "What is 6*7?\n\n"
        'Think, then end with "The correct answer is: X", where X is your answer, in brief.'
    )


@pytest.mark.parametrize(
    ("prompt", "lettered", "free_form"),
    [
        (
            "Q: {question}\nUse \\boxed{} or \\boxed{x}.",
            "Q: Which {choices}?\n\n(A) red\n(B) blue\nUse \\boxed{} or \\boxed{x}.",
            "Q: What is 6*7?\nUse \\boxed{} or \\boxed{x}.",
        ),
        (
            "{question}\n{choices}\nGo. {letters}",
            "Which {choices}?\n(A) red\n(B) blue\nGo. A, B",
            "What is 6*7?\nGo. ",
        ),
    ],
)
def test_a_prompt_is_the_whole_message(prompt, lettered, free_form):
    wording = Wording(prompt, "Antwort:")
    assert (wording.ask(LETTERED), wording.ask(FREE_FORM)) == (lettered, free_form)


def test_a_stem_without_a_prompt_is_asked_for():
    assert 'end with "答案是（X）", where' in Wording(stem="答案是（").ask(LETTERED)
    assert 'end with "\\boxed{X}", where' in Wording(stem="\\boxed{").ask(FREE_FORM)


@pytest.mark.parametrize(("stem", "lettered", "free_form"), STEMS)
def test_what_is_taught_after_a_stem_is_what_is_scored_and_read(stem, lettered, free_form):
    tokenizer = tiny_tokenizer()
    prompter = Prompter(tokenizer, PromptFormat(OPENED, wording=Wording(stem=stem)))
    for question, ending in ((LETTERED, lettered), (FREE_FORM, free_form)):
        taught = prompter.recall_example(question, question.answer)
        assert tokenizer.decode(taught.context + taught.answer).endswith(f"</think>\n\n{ending}")
        assert is_right(f"Hm.</think>Also gut. {ending}", question, stem)
    taught = prompter.recall_example(LETTERED, "B")
    before, letters = prompter.letter_tokens(prompter.at_stem(prompter.prompt(LETTERED)), "AB")
    assert [*before, letters[1]] == (taught.context + taught.answer)[: len(before) + 1]


@pytest.mark.parametrize(
    ("reply", "stem", "letter"),
    [
        ("红色不对，所以答案是（B）。", "答案是（", "B"),
        ("所以答案是 (B)", "答案是（", "B"),
        ("所以**答案**：B。", "答案：", "B"),
        ("Rot passt nicht. Daher: die Antwort ist **(B) blue**.", "Die Antwort ist (", "B"),
        ("答案是（A）或（B）。", "答案是（", None),
        ("Die Antwort ist (A) oder (B).", "Die Antwort ist (", None),
        ("Die Antwort ist nicht (A).", "Die Antwort ist (", None),
        ("The answer is (B).", "Answer:", "B"),
    ],
)
def test_a_reply_in_the_stems_form_is_read_in_any_language(reply, stem, letter):
    assert extract_answer(reply, LETTERED.choices, stem=stem) == letter


def test_a_stored_format_fits_only_the_options_that_made_it():
    given = {"prompt": "F: {question}", "stem": "A:", "chat_template_kwargs": {"b": 1, "a": [2]}}
    options = validated(PromptOptions, given)
    made = PromptFormat(OPENED, options.chat(), options.wording())
    stored = from_json(PromptFormat, to_line(made), "stored")
    assert options.fit(stored)
    assert hash(PromptOptions.of_format(stored)) == hash(options)
    for name in given:
        assert not PromptOptions(**given | {name: None}).fit(stored)
    assert PromptOptions().fit(from_json(PromptFormat, '{"thought": {"kind": "prefilled"}}', ""))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": "Solve {problem}"}, "needs {question}"),
        ({"prompt": "{{question}}"}, "single braces"),
        ({"prompt": "{question} Use \\boxed{{}}."}, "single braces"),
        ({"prompt": "{question}\\nThink."}, "real line break"),
        ({"stem": " "}, "before the answer"),
        ({"stem": "The answer is (X)"}, "before the answer"),
        ({"stem": "\\boxed{}"}, "before the answer"),
        ({"chat_template_kwargs": "effort=low"}, "no JSON object"),
        ({"chat_template_kwargs": "[1]"}, "no JSON object"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(FarlError, match=message):
        validated(PromptOptions, given)
