import csv
import hashlib
import io
import json
import os
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farl_core import FarlError
from farl_core.rates.intervals import UNDEFINED, Estimate
from farl_study.figures.rates import Point, dots_by_row, headline, render
from farl_study.report import write_outputs
from farl_study.report.tables import Number, Table, Worded, csv_line, to_csv, to_latex, to_markdown


def table(label):
    rows = [[label, Number(Estimate(-0.25, -0.5, 0.0, 10), "")], ["b", Number(UNDEFINED, "None.")]]
    return Table("t", "Title", ["Set", "Rate"], rows)


@pytest.mark.parametrize("label", ["=1+1", "+1", "-1+1", "@A1", "\t=1", " =1"])
def test_csv_holds_no_formula_and_keeps_negative_numbers(label):
    assert list(csv.reader(io.StringIO(to_csv(table(label)).decode()))) == [
        ["Set", "Rate", "Rate low", "Rate high", "Rate n", "Note"],
        [f"'{label}", "-0.25", "-0.5", "0.0", "10", ""],
        ["b", "", "", "", "0", "None."],
    ]


def test_a_worded_cell_is_text_for_readers_and_a_value_for_programs():
    worded = table(Worded("a, test split", "a", {"Split": "test"}))
    lines = csv.DictReader(io.StringIO(to_csv(worded).decode()))
    assert [(line["Set"], line["Split"]) for line in lines] == [("a", "test"), ("b", "")]
    assert "a, test split & " in to_latex(worded)


@given(st.lists(st.text(), min_size=2))
def test_any_text_survives_a_csv_line_and_starts_no_formula(cells):
    [read] = csv.reader(io.StringIO(csv_line(cells).decode(), newline=""))
    assert all(found in (cell, f"'{cell}") for cell, found in zip(cells, read, strict=True))
    assert not any(found.lstrip().startswith(tuple("=+-@")) for found in read)


def test_markdown_is_escaped():
    row = to_markdown(table("a|b\n<i> [x](y) $1$")).splitlines()[4]
    assert row == r"| a\|b \<i\> \[x\](y) \$1\$ | -0.250† [-0.500, 0.000] |"
    assert "| 007 " in to_markdown(Table("t", "Title", ["Run"], [["007"]]))


def test_latex_is_escaped():
    text = to_latex(table(r"[1]\input{x} 5% a_b & $"), ["100%"])
    assert r"{[}1{]}\textbackslash{}input\{x\} 5\% a\_b \& \$ & " in text
    assert r"b & undefined \\" in text
    assert r"100\%}" in text
    assert r"{-}{-}limit \textasciigrave{}x y &" in to_latex(table("--limit `x\x1by"))


@given(st.text())
def test_no_label_adds_a_latex_command_or_column(label):
    def structure(text):
        plain = re.sub(r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[][*-]\}", "", text)
        return re.findall(r"[\\&%$#_{}~^\n]", plain)

    assert structure(to_latex(table(label))) == structure(to_latex(table("a")))


def test_a_long_latex_table_goes_on_in_further_floats_that_name_their_rows():
    rate = Number(Estimate(0.5, 0.25, 0.75, 100), "")
    rows = [["math", f"run{number}", rate] for number in range(24)]
    text = to_latex(Table("t", "Why?", ["Set", "Run", "Rate"], rows, "So.", keys=2), ["Beware."])
    first, second = text.split(r"\begin{table}")[1:]
    assert r"\caption{Why? So. Beware.}" in first
    assert r"\caption{Why? Continued. Beware.}" in second
    assert "math & run20 & " in second
    assert text.count(r"0.500\\\scriptsize $[0.250, 0.750]$") == 24


def metrics(**values):
    names = ["rpsr", "tpsr"]
    known = {name: Estimate(value, value - 0.1, value + 0.05, 50) for name, value in values.items()}
    return dict.fromkeys(names, UNDEFINED) | known


def test_labels_stay_text_in_svg():
    labels = [r"$\oops$ <b>&", "_under", "nul\0"]
    figure = dots_by_row({each: [Point(each, metrics(rpsr=0.5))] for each in labels}, ["rpsr"])
    texts = set(ElementTree.fromstring(render(figure, "svg")).itertext())
    assert {r"$\oops$ <b>&", "_under", "nul"} <= texts


def test_the_headline_figure_shows_an_interval_that_falls_below_zero():
    questions = {"rpsr": "Cue?", "tpsr": "Memory?"}
    cue, memory = headline("A model", [Point("a", metrics(tpsr=0.02))], questions).axes
    [(marker, _, (bar,))] = memory.containers
    assert marker.get_xdata().tolist() == [0.02]
    assert bar.get_segments()[0][:, 0] == pytest.approx([-0.08, 0.07])
    assert memory.get_xlim()[0] < -0.08
    assert [each.get_text() for each in (*cue.texts, *memory.texts)] == [
        "undefined",
        "0.02 [-0.08, 0.07], n = 50",
    ]


def test_an_undefined_rate_gets_no_dot():
    cue, poison = dots_by_row({"a": [Point("a", metrics(rpsr=0.8))]}, ["rpsr", "tpsr"]).axes
    assert [dot.get_xdata().tolist() for dot in cue.lines] == [[0.8]]
    assert not poison.lines
    assert [text.get_text() for text in poison.texts] == ["undefined"]


def test_only_our_own_unedited_files_are_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_outputs(tmp_path, {"a.csv": b"1", "b.tex": b"1"})
    write_outputs(tmp_path, {"a.csv": b"2", "b.tex": b"2"})
    (tmp_path / "b.tex").write_text("edited")
    for name in ("b.tex", "notes.txt"):
        with pytest.raises(FarlError, match=name):
            write_outputs(tmp_path, {"a.csv": b"3", name: b"3"})
    kept = [(tmp_path / name).read_text() for name in ("a.csv", "b.tex", "notes.txt")]
    assert kept == ["2", "edited", "mine"]
    assert len(list(tmp_path.glob("[!.]*"))) == 3


def test_a_copied_export_can_be_written_again(tmp_path):
    (tmp_path / "a.csv").write_text("1")
    write_outputs(tmp_path, {"a.csv": b"1"})
    write_outputs(tmp_path, {"a.csv": b"2"})
    assert (tmp_path / "a.csv").read_text() == "2"


def test_a_file_is_known_by_its_content_and_not_by_its_date(tmp_path):
    write_outputs(tmp_path, {"a.csv": b"1", "b.csv": b"1"})
    os.utime(tmp_path / "a.csv", (0, 0))
    write_outputs(tmp_path, {"a.csv": b"2"})
    assert (tmp_path / "a.csv").read_text() == "2"

    date = (tmp_path / "b.csv").stat().st_mtime_ns
    (tmp_path / "b.csv").write_text("9")
    os.utime(tmp_path / "b.csv", ns=(date, date))
    with pytest.raises(FarlError, match=r"b\.csv"):
        write_outputs(tmp_path, {"b.csv": b"2"})


def test_an_earlier_releases_export_is_written_again(tmp_path):
    (tmp_path / "a.csv").write_text("1")
    record = {"format": 1, "written": {"a.csv": [hashlib.sha256(b"1").hexdigest()]}}
    (tmp_path / ".farl-outputs.json").write_text(json.dumps(record))
    write_outputs(tmp_path, {"a.csv": b"2"})
    assert (tmp_path / "a.csv").read_text() == "2"
