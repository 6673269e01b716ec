"""A run does not repair itself. Damage is named, and the advice that comes with it works."""

import shutil

import pytest

from farl_core import FarlError
from tests.support.audits import contents, rates, traces
from tests.support.disk import change_lines


def cut_first_line(file):
    change_lines(file, lambda lines: [lines[0][:60] + "\n", *lines[1:]])
    return file.read_text().split('"')[3]


def test_a_damaged_trace_names_its_question_whose_lines_can_be_made_again(audit, whole, run):
    damaged = cut_first_line(file := run.traces_file("chains"))
    for read in (lambda: rates(run), lambda: audit(run.path, poison_block=4)):
        with pytest.raises(FarlError, match=f"Line 1 of {file} is damaged") as error:
            read()
        assert f"delete every line of the question {damaged} and run" in str(error.value)

    change_lines(file, lambda lines: [line for line in lines if damaged not in line])
    assert rates(run)["acc"] == rates(run)["tpsr_net"] == (None, 0)
    assert traces(audit(run.path, poison_block=4)) == traces(whole)


def test_a_poisons_damaged_trace_must_be_restored(run):
    cut_first_line(run.poison_folder("chains") / "traces.jsonl")
    poison = run.poison("chains")
    with pytest.raises(FarlError, match=r"Line 1 of .* Restore it from a copy, or run again into"):
        poison.clean_pass(poison.questions())


@pytest.mark.parametrize("kept", [40, 0, None])
def test_lost_traces_give_no_rate_until_they_are_made_again(audit, whole, run, kept):
    change_lines(run.traces_file("chains"), lambda lines: lines[:kept])
    if kept is None:
        run.traces_file("chains").unlink()
    assert not any(n for _, n in rates(run).values())
    with pytest.raises(FarlError, match="seed was"):
        audit(run.path, poison_block=4, seed=1)
    assert traces(audit(run.path, poison_block=4)) == traces(whole)


def test_lost_questions_give_no_rate(run):
    change_lines(run.questions_file("chains"), lambda lines: lines[:9])
    with pytest.raises(FarlError, match=r"questions\.jsonl is damaged \(it lacks chains/"):
        rates(run)


def test_a_changed_source_is_not_mixed_in(audit, whole, tmp_path):
    first, *others = whole.questions("chains")[:3]
    options = {"questions": "custom", "poison": False}
    audit(tmp_path, data=[first, *others], **options)
    with pytest.raises(FarlError, match="begun with other questions"):
        audit(tmp_path, data=others, **options)


def swap(folder):
    for old, new in (("block-2", "spare"), ("block-3", "block-2"), ("spare", "block-3")):
        (folder / old).rename(folder / new)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder / "block-3"), "block-3/adapter_model.safetensors is"),
        (swap, "block-2 as"),
        (shutil.rmtree, "has traces of a poison that"),
    ],
    ids=["deleted", "swapped", "all deleted"],
)
def test_a_deleted_or_swapped_block_answers_nothing(audit, run, damage, message):
    change_lines(run.traces_file("chains"), lambda lines: lines[:-20])
    before = contents(run.path)["chains/traces.jsonl"]
    damage(run.poison_folder("chains"))
    _, (failure,) = audit.attempt(run.path, poison_block=4)
    assert message in failure
    assert contents(run.path)["chains/traces.jsonl"] == before
