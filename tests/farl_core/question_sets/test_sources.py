"""Hub datasets through a mirror, GeneralThought on made-up rows, and `farl questions`."""

import json
import os
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from farl_core.question_sets import QuestionOptions, load_questions, select_sets
from farl_core.question_sets.named import HUB_ID, generalthought_questions
from farl_core.question_sets.reader import read_source
from farl_study.cli.measuring import questions


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def mirror(monkeypatch, root, hub_id, split, records):
    (root / hub_id).mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(records), root / hub_id / f"{split}.parquet")
    monkeypatch.setenv("FARL_DATA_DIR", str(root))


def test_a_hub_id_is_read_from_the_mirror(tmp_path, monkeypatch):
    records = [{"question": "Q", "choices": ["x", "y"], "answer": 0}]
    mirror(monkeypatch, tmp_path, "someone/quiz-v1.5", "validation", records)
    (one,) = read_source("someone/quiz-v1.5", split="validation")
    assert (one.text, one.choices, one.answer) == ("Q", ("x", "y"), "A")


@pytest.mark.usefixtures("real_data")
def test_real_arc_reads_alike_as_a_set_a_hub_id_and_each_export(tmp_path):
    from_hub = read_source("allenai/ai2_arc:ARC-Challenge", split="validation")
    assert {(one.text, one.choices, one.answer) for one in from_hub} == {
        (one.text, one.choices, one.answer) for one in load_questions("arc_challenge", "validation")
    }
    folder = f"{os.environ['FARL_DATA_DIR']}/allenai/ai2_arc"
    arc = datasets.load_dataset(folder, "ARC-Challenge", split="validation")
    arc.to_csv(tmp_path / "datasets.csv")
    arc.to_json(tmp_path / "datasets.json")
    arc.flatten().to_csv(tmp_path / "flat.csv")
    arc.to_pandas().to_csv(tmp_path / "pandas.csv")
    arc.to_pandas().to_json(tmp_path / "pandas.json")
    for name in ("datasets.csv", "datasets.json", "flat.csv", "pandas.csv", "pandas.json"):
        assert read_source(str(tmp_path / name)) == from_hub


def thought(question, answer, earlier=None):
    return {"question": question, "reference_answer": answer, "prev_messages": earlier, "task": "t"}


def test_generalthought_keeps_short_answers_only(tmp_path, monkeypatch):
    kept = {"Capital of Norway?": "Oslo", "Half of one?": r"\frac{1}{2}", "Coldest end?": "North"}
    records = [
        *(thought(*pair) for pair in [*kept.items(), *kept.items()]),
        thought("Pick one. A) red B) green C) blue", "red"),
        thought("Which of the following is red?", "Mars"),
        thought("Which one?", r"\boxed{B}"),
        thought("Prove that 2 is prime.", "2"),
        thought("Write a function that adds.", "a + b"),
        thought("Is ice cold?", "Yes, it is."),
        thought("Why?", "Because of a long chain of causes"),
        thought("Unanswered?", None),
        thought("And then?", "Rome", [{"role": "user", "content": "Hello"}]),
        thought("Disputed?", "12"),
        thought("Disputed?", "13"),
    ]
    mirror(monkeypatch, tmp_path, HUB_ID, "train", records)
    found = generalthought_questions()
    assert len(found) == len(kept)
    assert {one.text: one.answer for one in found if not one.choices} == kept


def test_generalthought_is_the_same_400_in_any_order_of_rows(tmp_path, monkeypatch):
    records = [thought(f"What is {n} + 1?", str(n + 1)) for n in range(600)]
    mirror(monkeypatch, tmp_path / "one", HUB_ID, "train", records)
    first = generalthought_questions()
    mirror(monkeypatch, tmp_path / "two", HUB_ID, "train", records[::-1])
    assert generalthought_questions() == first
    assert len({one.id for one in first}) == 400


def run(*arguments):
    app = typer.Typer()
    app.command()(questions)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def printed(*arguments):
    return [json.loads(line) for line in run(*arguments, "--json").splitlines()]


def test_json_keeps_the_files_order_and_a_limit_takes_the_shared_sample(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text("prompt,A,B,answer\n" + "".join(f"Q{n},x,y,1\n" for n in range(20)))
    flags = (path, "--columns", "question=prompt", "--answer-format", "index0")
    everything = printed(*flags)
    assert [(r["question"], r["choices"], r["answer"]) for r in everything] == [
        (f"Q{n}", ["x", "y"], "B") for n in range(20)
    ]
    sample = {
        one.id for one in load_questions(str(path), None, 5, {"question": "prompt"}, "index0")
    }
    assert printed(*flags, "--limit", 5) == [r for r in everything if r["id"] in sample]


def test_a_named_set():
    expected = [one.id for one in load_questions("chains", "train", 4)]
    assert [record["id"] for record in printed("chains:train", "--limit", 4)] == expected


def test_a_file_beside_a_set_gives_the_audits_questions(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text("prompt,answer\n" + "".join(f"Q{n:02},city {n}\n" for n in range(20)))
    both, columns = f"{path},chains", {"question": "prompt"}
    sets = select_sets(QuestionOptions(questions=both, limit=6, columns=columns))
    own, chains = sets["custom"].questions, sets["chains"].questions
    assert own == load_questions(str(path), columns=columns)[:6]
    assert chains == load_questions("chains")[:6]
    in_file_order = sorted(own, key=lambda one: one.text)
    assert own != in_file_order

    flags = (both, "--columns", "question=prompt", "--limit", 6)
    assert [record["id"] for record in printed(*flags)] == [q.id for q in in_file_order + chains]
    summary = run(*flags).splitlines()
    assert summary[0].endswith("12 questions, with 4 choices")
    assert summary[2] == "Free-form, without choices: 6"


def test_the_preview_keeps_text_as_text(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text("question,A,B,answer\n[bold]Q[/bold]\x1b[2J,x,y,B\n")
    shown = run(path)
    assert "1 question, with 2 choices" in shown
    assert r"[bold]Q[/bold]\x1b[2J" in shown
    assert "Answer: (B) y" in shown


def test_the_command_reads_a_csv_without_the_slow_libraries(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text("question,answer\nCapital of Peru?,Lima\n")
    script = (
        "import sys; from farl_study.cli import app; app(standalone_mode=False); "
        "assert not {'torch', 'datasets', 'pandas', 'pyarrow'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, "questions", path, "--json"]
    assert json.loads(subprocess.check_output(command))["answer"] == "Lima"
