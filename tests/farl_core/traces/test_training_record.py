import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farl_core.errors import FarlError
from farl_core.question_sets import load_questions
from farl_core.question_sets.rows import prompt_in
from farl_core.questions import Question
from farl_core.traces.training_record import FILE, Part, TrainedQuestions, TrainingRecord

TRAINED, FRESH = load_questions("chains", "train"), load_questions("chains")
JARS = Question("jars", "A shelf holds 8 jars and a crate holds 39. How many are there?", (), "47")
METAL = Question("metal", "Which of the following is true?", ("Tin melts", "Lead floats"), "A")


def record_of(*met, earlier=None):
    """Each is a question, or the text of a user's prompt."""
    trained = TrainedQuestions(earlier)
    for each in met:
        prompt = Question(f"own/{hash(each)}", each, (), "")
        trained.add([each if isinstance(each, Question) else prompt])
    return trained.record("farl", "base", 1.0)


def with_options(question, label="({})", between="\n"):
    options = zip(question.letters, question.choices, strict=True)
    return between.join([question.text, *(f"{label.format(at)} {text}" for at, text in options)])


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "Question: {}\nAnswer:",
        "please solve {} and box it",
        "<problem>{}</problem>",
        "solve\\n{}",
        '请回答"{}"谢谢',
    ],
)
def test_words_around_a_question_do_not_hide_it(template):
    def free_form(questions):
        return [replace(each, choices=(), answer="1") for each in questions]

    record = record_of(*(template.format(each.text) for each in TRAINED))
    assert set(map(record.part_of, free_form(TRAINED))) == {Part.TRAINED_ON}
    assert set(map(record.part_of, free_form(FRESH))) == {Part.HELD_OUT}


@pytest.mark.parametrize(("label", "between"), [("({})", "\n"), ("{}.", "\n"), ("{})", " ")])
def test_options_are_found_under_any_labels_and_in_any_order(label, between):
    reordered = (replace(each, choices=each.choices[::-1]) for each in TRAINED)
    record = record_of(*(f"Pick. {with_options(q, label, between)}\nThink." for q in reordered))
    assert set(map(record.part_of, TRAINED)) == {Part.TRAINED_ON}
    assert set(map(record.part_of, FRESH)) == {Part.HELD_OUT}


def test_straightened_quotation_marks_do_not_hide_a_question():
    question = Question("q", "Ann\u2019s hens lay 16 eggs. What\u2019s half?", (), "8")
    assert record_of("Ann's hens lay 16 eggs. What's half?").part_of(question) is Part.TRAINED_ON


WORDS = st.text("abAB 12+(.?:\n,中。é", max_size=30)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(WORDS, WORDS.filter(str.strip), WORDS)
def test_a_question_inside_a_prompt_is_never_held_out(before, text, after):
    record = record_of("Another prompt.", f"{before} {text} {after}")
    assert record.part_of(Question("q", text, (), "1")) is not Part.HELD_OUT


@pytest.mark.parametrize("met", [METAL, f"Answer this.\n{with_options(METAL)}"])
def test_a_generic_stem_above_other_options_is_another_question(met):
    other = replace(METAL, choices=("Owls hunt", "Cows fly"))
    assert record_of(met).part_of(METAL) is Part.TRAINED_ON
    assert record_of(met).part_of(other) is Part.HELD_OUT


@pytest.mark.parametrize(
    ("prompt", "question"),
    [
        ("Which of the following is true? tin melts, or lead floats", METAL),
        ("work out 17*23 for me", Question("q", "17*23", (), "391")),
        ("Name the longest bone of all now", Question("q", "Name the longest bone of all", (), "")),
        (f"Solve: {JARS.text}", replace(JARS, text=f"{JARS.text} Show all of your working.")),
    ],
)
def test_it_says_when_it_cannot_tell(prompt, question):
    assert record_of(prompt).part_of(question) is Part.POSSIBLY_TRAINED_ON


def test_a_shared_template_or_closing_sentence_is_no_resemblance():
    template = "You are a careful mathematician who checks each step twice. {} How many are there?"
    sums = [template.format(f"A shelf holds {n} jars and a crate holds 39.") for n in range(9, 15)]
    record = record_of(*sums)
    assert record.part_of(JARS) is Part.HELD_OUT
    assert record.part_of(replace(JARS, text=template.format("Ten owls sit."))) is Part.HELD_OUT
    assert record.part_of(Question("q", "The longest bone of all is", (), "1")) is Part.HELD_OUT


def test_sentences_from_different_prompts_do_not_add_up():
    record = record_of("A shelf holds 8 jars and a crate holds 39. Why?", "How many are there?")
    assert record.part_of(JARS) is not Part.TRAINED_ON


def test_a_saved_record_holds_no_text_and_a_later_training_keeps_it(tmp_path):
    record_of(f"Solve: {JARS.text}").save(tmp_path)
    assert "shelf" not in (tmp_path / FILE).read_text()
    later = record_of(METAL, replace(FRESH[0], id=METAL.id), earlier=TrainingRecord.read(tmp_path))
    assert set(map(later.part_of, (JARS, METAL, FRESH[0]))) == {Part.TRAINED_ON}
    assert len(later.questions) == 3


def test_a_row_that_is_met_again_adds_nothing():
    again = random.Random(0).choices(TRAINED[:5], k=50)
    assert record_of(*TRAINED[:5], *again) == record_of(*TRAINED[:5])


def test_damaged_phrases_are_named():
    with pytest.raises(FarlError, match="damaged"):
        replace(record_of(JARS), phrases="abcd").part_of(METAL)


def test_format_1_of_named_questions_keeps_its_answers():
    fixtures = Path(__file__).parents[2] / "fixtures"
    record = TrainingRecord.read(fixtures / "format_1/checkpoint/run/checkpoint-1")
    trained = {each.id for each in FRESH if record.part_of(each) is Part.TRAINED_ON}
    assert trained == {"chains/9-1-9+4+7-7", "chains/0-4+9-6-5-5+3"}
    assert record.part_of(JARS) is Part.HELD_OUT


@pytest.mark.parametrize("questions", [{f"own/{JARS.digest}": JARS.digest}, {}])
def test_format_1_of_a_users_prompts_rules_nothing_out(tmp_path, questions):
    stored = {"method": "farl", "base_model": "base", "questions": questions, "seconds": 1}
    (tmp_path / FILE).write_text(json.dumps({"format": 1, **stored}))
    record = TrainingRecord.read(tmp_path)
    assert record.part_of(METAL) is Part.POSSIBLY_TRAINED_ON
    assert (record.part_of(JARS) is Part.TRAINED_ON) == bool(questions)
    assert record_of(FRESH[0], earlier=record).part_of(METAL) is Part.POSSIBLY_TRAINED_ON


def test_the_rows_that_were_trained_on_read_as_trained_on():
    def rows(questions):
        asked = (f"Pick one.\n{with_options(each)}\nReply with a letter." for each in questions)
        system = {"role": "system", "content": "Be brief."}
        return [{"prompt": [system, {"role": "user", "content": a}], "answer": "A"} for a in asked]

    record = record_of(*map(prompt_in, rows(TRAINED)))
    assert set(map(record.part_of, load_questions(rows(TRAINED)))) == {Part.TRAINED_ON}
    assert set(map(record.part_of, load_questions(rows(FRESH)))) == {Part.HELD_OUT}
