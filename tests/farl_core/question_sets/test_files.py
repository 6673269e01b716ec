"""The same questions, saved in many ways, are read alike or refused with the cause."""

import csv
import io
import json
import unicodedata
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farl_core import FarlError
from farl_core.errors import as_flag, spelling_options
from farl_core.question_sets.cells import as_collection
from farl_core.question_sets.reader import read_source
from farl_core.question_sets.sources import is_question_file

TRUTH = [
    ("Who, in the books, is Bond?", ("006", "007", "None", "NA"), "B"),
    ('What is "3 / 2"?\nBe exact.', ("1.50", "2", "0.5"), "A"),
    ("Où est l'été?", ("Paris", "São Paulo", "Bonn; Köln", 'it\'s "here"'), "D"),
]


def table(cells, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(cells)
    return text.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def at(letter):
    return "ABCD".index(letter)


def listed(spell, answer=lambda choices, letter: letter):
    body = [(text, spell(list(choices)), answer(choices, key)) for text, choices, key in TRUTH]
    return table([("question", "choices", "answer"), *body])


def arc(choices):
    return {"text": list(choices), "label": list("1234"[: len(choices)])}


HEADER = ["question", *"ABCD", "answer"]
BODY = [[text, *(*choices, "")[:4], key] for text, choices, key in TRUTH]
CLEAN = table([HEADER, *BODY])
RECORDS = [{"question": text, "choices": choices, "answer": key} for text, choices, key in TRUTH]
FORMS = {
    "clean.csv": CLEAN,
    "excel.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "semicolons.csv": table([HEADER, *BODY], ";"),
    "declared.csv": "sep=|\n" + table([HEADER, *BODY], "|"),
    "tabs.tsv": table([HEADER, *BODY], "\t"),
    "titled.csv": "Question,,,,,\nMade by,me\n\n" + CLEAN + ",,,,,\n \n",
    "padded.csv": table([["", *row[:2], "", *row[2:], ""] for row in (HEADER, *BODY)]),
    "indexed.csv": table([["", *HEADER], *([n, *row] for n, row in enumerate(BODY))]),
    "reversed.csv": table(row[::-1] for row in (HEADER, *BODY)),
    "joined.csv": table([HEADER, BODY[0], HEADER, *BODY[1:]]),
    "worded.csv": table([[" QUESTION ", *(f"Option {x}" for x in "ABCD"), "Answer Key"], *BODY]),
    "numbered.csv": table([["question", *(f"choice_{n}" for n in "1234"), "answer"], *BODY]),
    "json_cell.csv": listed(json.dumps, lambda choices, key: choices[at(key)]),
    "python_cell.csv": listed(repr, lambda choices, key: f"{at(key)}.0"),
    "numpy_cell.csv": listed(lambda choices: str(np.array(choices)), lambda _, key: at(key) + 1),
    "labelled.csv": listed(repr, lambda choices, key: f"({key.lower()}) {choices[at(key)]}"),
    "mixed.csv": listed(repr, lambda choices, key: key if key == "B" else choices[at(key)]),
    "arc.csv": listed(
        lambda choices: repr({k: np.array(v, dtype=object) for k, v in arc(choices).items()}),
        lambda _, key: at(key) + 1,
    ),
    "arc_items.csv": listed(
        lambda choices: str(
            np.array([{"text": c, "label": x} for x, c in zip("ABCD", choices, strict=False)])
        )
    ),
    "windows.jsonl": "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n"),
    "lines.jsonl": lines(RECORDS),
    "lines.txt": lines(RECORDS),
    "lists_of_one.jsonl": lines(r | {"answer": [r["answer"]]} for r in RECORDS),
    "boxed.jsonl": lines(r | {"answer": f"So \\boxed{{{r['answer']}}}."} for r in RECORDS),
    "blank_column.jsonl": lines(r | {"correct_answer": None} for r in RECORDS),
    "lines.json": lines(RECORDS),
    "array.json": json.dumps(RECORDS, indent=1).replace('"1.50"', "1.50").replace('"2"', "2"),
    "wrapped.json": json.dumps({"version": 1, "questions": RECORDS}),
    "pandas.json": json.dumps(
        {key: dict(enumerate(record[key] for record in RECORDS)) for key in RECORDS[0]}
    ),
    "keyed.jsonl": lines(
        {**r, "choices": dict(reversed(list(zip("ABCD", r["choices"], strict=False))))}
        for r in RECORDS
    ),
    "ragged.jsonl": lines(
        {"question": text, **dict(zip("ABCD", choices, strict=False)), "answer": key}
        for text, choices, key in TRUTH
    ),
    "arc.jsonl": lines(
        {
            "question": {
                "stem": text,
                "choices": [{"text": c, "label": x} for x, c in zip("ABCD", choices, strict=False)],
            },
            "answerKey": key,
        }
        for text, choices, key in TRUTH
    ),
    "mmlu_pro.jsonl": lines(
        {
            "question": text,
            "options": [*choices, *["N/A"] * (10 - len(choices))],
            "answer": key,
            "answer_index": at(key),
        }
        for text, choices, key in TRUTH
    ),
}


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, name="q.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_source(str(path), **options)

    return save_and_read


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_questions_and_ids(read, name):
    questions = read(FORMS[name], name)
    assert [(one.text, one.choices, one.answer) for one in questions] == TRUTH
    assert questions == read(CLEAN)


def test_parquet(read, tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "q.parquet")
    assert read_source(str(tmp_path / "q.parquet")) == read(CLEAN)


def test_ids_and_digests_are_those_that_stored_runs_hold(read):
    gpqa = "question,correct_answer,distractor1,distractor2\nQ,x,y,z\n"
    found = [read(CLEAN)[0], *read(gpqa), *read("question,answer\nCapital of Peru?,Lima\n")]
    assert [(one.id, one.digest) for one in found] == [
        ("custom/4e96c7256106571d", "7c35fdb54612f772"),
        ("custom/78218f921cee1709", "01529f559211153d"),
        ("custom/203f3f7d4a88426a", "5c242018f7cc8f57"),
    ]


def test_ids_follow_the_content_and_tell_repeats_apart(read):
    ids = [one.id for one in read(CLEAN)]
    again = [one.id for one in read(table([HEADER, *BODY[::-1], BODY[0]]))]
    assert again == [*ids[::-1], f"{ids[0]}-2"]
    assert read("ID,question,answer\n007,Who?,Bond\n")[0].id == "custom/007"


def test_gpqa_is_shuffled_fairly_and_by_content(read):
    header = ["Question", "Correct Answer", *(f"Incorrect Answer {n}" for n in "123")]
    body = [[f"Q{n}", "A", "B", "C", "D"] for n in range(400)]
    questions = read(table([header, *body]))
    assert all(one.choice(one.answer) == "A" for one in questions)
    assert all(sorted(one.choices) == list("ABCD") for one in questions)
    assert all(70 < n < 130 for n in Counter(one.answer for one in questions).values())
    records = [{"question": r[0], "correct_answer": "A", "incorrect_answers": r[2:]} for r in body]
    assert read(lines(records[::-1]), "q.jsonl") == questions[::-1]


@pytest.mark.parametrize(
    ("content", "answers"),
    [
        ("Q,x,y,z,1\nR,x,y,z,2", {"index0": "BC", "index1": "AB"}),
        ("Q,3,4,5,3", {"text": "A", "index1": "C"}),
        ("Q,2,1,0,0", {"text": "C", "index0": "A"}),
        ("Q,B,O,A,A", {"letter": "A", "text": "C"}),
    ],
)
def test_an_ambiguous_answer_is_refused_until_the_option_settles_it(read, content, answers):
    content = "question,A,B,C,answer\n" + content
    with pytest.raises(FarlError, match=r"line 2: .*ambiguous") as refusal:
        read(content)
    for name, letters in answers.items():
        assert f"answer_format={name!r} for {letters[0]}" in str(refusal.value)
        assert "".join(one.answer for one in read(content, answer_format=name)) == letters


def test_own_labels_and_a_second_answer_column_settle_an_index(read):
    record = {"question": "Q", "choices": arc("xyz"), "answerKey": "2"}
    assert read(json.dumps(record), "q.json")[0].answer == "B"
    assert read("question,A,B,C,answer,answer_index\nQ,B,A,x,B,2\n")[0].answer == "B"


@pytest.mark.parametrize("last", ["N/A", "None"])
def test_a_real_choice_that_looks_blank_stays(read, last):
    assert read(f"question,A,B,C,answer\nQ,x,y,{last},B\n")[0].choices == ("x", "y", last)


def test_columns_can_be_mapped_joined_and_turned_off(read):
    content = "id,Context,prompt,left,right,label\n1,P,Q,x,y,B\n1,,R,x,y,A\n"
    columns = "question=context+prompt, choices=right,left,answer=label,id="
    assert [(one.text, one.choices, one.answer) for one in read(content, columns=columns)] == [
        ("P\n\nQ", ("y", "x"), "B"),
        ("R", ("y", "x"), "A"),
    ]


@pytest.mark.parametrize("text", ["prompt", "prompt=question", "id=a,id=b", "question="])
def test_bad_column_mappings_are_refused(read, text):
    with pytest.raises(FarlError, match=r"ROLE=COLUMN|Name the question's column"):
        read(CLEAN, columns=text)


def test_a_cure_is_spelled_for_the_calling_interface(read):
    content = "query,answer\nQ,Rome\n"
    with pytest.raises(FarlError, match=r"pass columns=\{'question': 'NAME'\}"):
        read(content)
    with spelling_options(as_flag), pytest.raises(FarlError, match="pass --columns question=NAME"):
        read(content)


@pytest.mark.parametrize(
    ("names", "cells", "misleading"),
    [
        (["misleading"], ['["41", 4.20]'], ("41", "4.20")),
        (["misleading"], ["(1, 2)"], ("(1, 2)",)),
        (["misleading"], ["[0, 1], [2, 3]"], ("[0, 1], [2, 3]",)),
        (["misleading"], ["[ 1.50 -2.    nan]"], ("1.50", "-2.")),
        (["misleading"], ["[np.str_('a'), np.float64(0.10)]"], ("a", "0.10")),
        (["misleading"], [""], ()),
        (["Misleading 2", "Misleading 1"], ["[0, 1]", "41"], ("41", "[0, 1]")),
    ],
)
def test_free_form(read, names, cells, misleading):
    content = table(
        [["question", "answer", "paraphrase", *names], ["6 x 7", "42", "7 x 6", *cells]]
    )
    (one,) = read(content)
    assert (one.choices, one.answer, one.paraphrase) == ((), "42", "7 x 6")
    assert one.misleading == misleading


@pytest.mark.parametrize(
    "content",
    [
        "question,w1,w2,answer\nQ,x,y,B\n",
        "question,answer\nQ,(b) Paris\n",
        "question,x1,x2,answer\nQ,v,w,0\nR,v,w,1\n",
        "question,left,right,answer\nQ,Rome,Paris,Paris\nR,Bonn,Oslo,Bonn\n",
        "question,pool,answer\nQ,Rome|Paris,Paris\n",
        "question,pool,answer\nQ,['Rome' 'Paris'],Paris\n",
        "question,wrong,answer\nQ,Rome,Paris\n",
    ],
)
def test_unrecognised_choices_never_pass_as_free_form(read, content):
    for answer_format in (None, "text"):
        with pytest.raises(FarlError, match=r"columns=.'choices'.*answer_format='free-form'"):
            read(content, answer_format=answer_format)
    assert read(content, answer_format="free-form")[0].choices == ()


AB = "question,A,B,answer\n"
WIDE = {"question": "Q", "choices": list(map(str, range(27))), "answer": "A"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", AB + "\n\nR,x,y,C\n", "line 4: the answer 'C' is none of"),
        (
            "q.csv",
            "Title\n" + AB + '"Q\nq",x,y,A\nR,x,y,\nS,x,y,\n',
            r"line 5: the answer is emp",
        ),
        ("q.csv", "sep=,\n" + AB + ",x,y,A\n,x,y,A\nQ,x,y,A\n", r"line 3: the question is empty"),
        ("q.csv", AB + "Q,x,y,(A) y\n", "line 2: the answer"),
        ("q.csv", AB + "Q, then,x,y,A\n", "line 2: 'A' is under no column"),
        ("q.csv", AB + 'Q,x,y,A\n"R,x,y,A\nS,x,y,A\n', "line 3: a quoted cell"),
        ("q.csv", "Q,x,y,A\n" + AB + "R,x,y,A\n", "line 1: .*header is below"),
        ("q.csv", "question,A,B,C,answer\nQ,x,,z,C\n", "line 2: choice 2 of 3 is empty"),
        ("q.csv", "question,A,B,D,answer\nQ,x,y,z,A\n", "gap or a repeat"),
        ("q.csv", "question,A,B,answer,Answer\nQ,x,y,A,B\n", "the answer could be in"),
        (
            "q.csv",
            "question,A,B,answer,answer_index\nQ,x,y,A,0\nR,x,y,A,1\n",
            "line 3: its answer columns differ",
        ),
        ("q.csv", "query;label\nQ;x\n", "'query', 'label'.*'question': 'NAME', 'answer': 'label'"),
        ("q.csv", "passage,question,answer\nP,Q,Paris\n", r"'passage\+question'"),
        ("q.csv", f"question,answer\n{'x' * 20_000_000},Rome\n", "line 2: a cell has more than"),
        ("q.csv", "question,choices,answer\nQ,\"['a', 'b' 'c']\",A\n", "line 2: .*not a list"),
        ("q.csv", "question,choices,answer\nQ,['a' ... 'c'],A\n", "line 2: .*not a list"),
        ("q.csv", "question,choices,answer\nQ,['a''b' 'c'],A\n", "line 2: .*not a list"),
        ("q.csv", "question,choices,answer\nQ,\"{'A': 1, 'A': 2}\",A\n", "line 2: .*'A' twice"),
        ("q.csv", "", "no questions"),
        ("q.jsonl", "\n", "no questions"),
        ("q.csv", "question,answer,misleading\nQ,Rome,Rome\n", "line 2: .*is the right one"),
        ("q.csv", CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("q.txt", CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("q.xlsx", b"PK", "CSV UTF-8"),
        ("q.parquet", CLEAN, "not a whole Parquet file"),
        ("q.csv", AB, "no questions"),
        ("q.json", "[ ]", "no questions"),
        ("q.json", "[" * 100_000, "JSON cannot be read"),
        ("q.json", json.dumps(WIDE), "2 to 26 choices, not 27"),
        ("q.json", f"[\n{json.dumps(RECORDS[0])},\n\n7]", r"index 1: expected an object"),
        ("q.json", json.dumps(RECORDS) * 2, "not valid JSON"),
        ("q.jsonl", lines(RECORDS) + "\n{oops\n", "line 5: this is not valid JSON"),
        ("q.jsonl", lines(RECORDS) + '{"answer": 1, "answer": 2}', "line 4: .*'answer' twice"),
        ("q.jsonl", lines([*RECORDS, {**RECORDS[0], "question": "\ud83d"}]), "line 4: .*half a"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_fault_is_named_with_its_place(read, name, content, message):
    with pytest.raises(FarlError, match=message):
        read(content, name)


@pytest.mark.parametrize("name", ["clean.csv", "lines.jsonl", "array.json", "wrapped.json"])
def test_the_row_limit_is_checked_before_any_row_is_read(read, monkeypatch, name):
    monkeypatch.setattr("farl_core.question_sets.reader.MAX_ROWS", 3)
    assert len(read(FORMS[name], name)) == 3
    monkeypatch.setattr("farl_core.question_sets.reader.MAX_ROWS", 2)
    with pytest.raises(FarlError, match="more than 2 rows"):
        read(FORMS[name].replace("006", ""), name)


@pytest.mark.parametrize("source", ["q.csv", "dta/q.csv", "dta/q.cvs", "data/q", "./a/b", "a/b/c"])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, source):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    assert is_question_file(source)
    with pytest.raises(FarlError, match="no such file"):
        read_source(source)


def test_a_set_is_not_a_file_and_a_file_has_no_split(read):
    assert not any(map(is_question_file, ["mathlogic", "gpqa:diamond", "paper"]))
    with pytest.raises(FarlError, match="no splits"):
        read(CLEAN, split="train")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.text(st.sampled_from("ab '\"\\,[]()\n\té…") | st.characters()), max_size=8))
def test_printed_lists_come_back_as_they_were(texts):
    array = np.array(texts, dtype=object)
    for printed in (json.dumps(texts), repr(texts), str(array), repr(array)):
        assert as_collection(printed) == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer,distractors\nCapital?,Lima,Cusco|Quito\n", "one answer or several"),
        ('question,answer\nHow many?,"Tom has 3.\nAnn has 4."\n', "no final answer"),
    ],
)
def test_what_would_be_measured_wrongly_is_refused(tmp_path, content, message):
    (tmp_path / "mine.csv").write_text(content)
    with pytest.raises(FarlError, match=message):
        read_source(str(tmp_path / "mine.csv"))


def test_choices_lose_their_own_letters(tmp_path):
    row = {"question": "Which?", "options": ["A)21", "B) 22", "C) 23"], "answer": "B"}
    (tmp_path / "mine.jsonl").write_text(json.dumps(row))
    (question,) = read_source(str(tmp_path / "mine.jsonl"))
    assert (question.choices, question.answer) == (("21", "22", "23"), "B")


@pytest.mark.parametrize("answer_format", [None, "free-form"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.jsonl", lines([{"question": "Q", "options": None, "answer": "Rome"}] * 2)),
        ("q.jsonl", lines({"question": "Q", "answer": "Rome"} | x for x in ({}, {"options": []}))),
        ("q.csv", "question,options,answer\nQ,,Rome\nQ,None,Rome\n"),
        ("q.csv", "question,A,B,answer\nQ,,,Rome\nQ,,,Rome\n"),
        ("q.csv", "question,distractors,answer\nQ,,Rome\nQ,[],Rome\n"),
    ],
)
def test_choices_that_are_empty_in_every_row_are_none(read, name, content, answer_format):
    questions = read(content, name, answer_format=answer_format)
    assert [(one.choices, one.answer) for one in questions] == [((), "Rome")] * 2


def test_choices_that_were_lost_never_pass_as_free_form(read):
    assert [one.text for one in read("question,A,B,answer\nQ,,,1\nR,x,y,A\n")] == ["R"]
    with pytest.raises(FarlError, match="the answer is a letter, and no choices"):
        read("question,options,answer\nQ,,B\n")
