import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from farl_core.prompting.prompts import Chat, Prompter
from farl_core.runs.folder import RunFolder
from farl_core.traces.log import read_questions
from farl_study import report
from farl_study.compare.runs import open_runs
from farl_study.compare.sections import write_comparison
from farl_study.mechanism import heads
from farl_study.report import REPORT_FILE
from farl_study.report.mechanism import sections
from farl_study.results import reasoning_graphs
from farl_study.results.groups import summarize_run
from farl_study.results.mechanism import GraphResult, read_result, read_trajectories
from tests.support.chromium import CHROMIUM, chromium
from tests.support.runs import DESIGN, Planted, questions_of, training_on
from tests.support.tiny import save_tiny_model, tiny_tokenizer

HOSTILE = "<img src=x onerror='window.ran=1'> 😀"


def compared(tmp_path, *runs, **options):
    page = write_comparison(
        open_runs([run.path for run in runs]), tmp_path / "comparison", **options
    )
    [section] = [section for section in page.sections if section.name == "Graphs"]
    return section.blocks


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_results_stored_with_an_earlier_run_open(tmp_path, version):
    stored = Path(__file__).parents[2] / "fixtures" / version
    run = RunFolder.open(shutil.copytree(stored / "run", tmp_path / "run"))
    shutil.copytree(stored / "mechanism", run.set_folder("chains"), dirs_exist_ok=True)

    shown = list(sections(run, summarize_run(run)))

    assert [section.name for section in shown] == ["Heads", "Patching", "Steps", "Graphs"]
    assert all(section.blocks[0].rows for section in shown)


def test_each_command_adds_its_figures_to_the_report(farl, audit, monkeypatch):
    run = audit()
    with monkeypatch.context() as quick:
        quick.setattr(report, "write_report", summarize_run)
        quick.setattr(heads, "_FEWEST_PATCHED", 0)
        for command in ("probe", "patch", "trajectory"):
            farl(command, run.path)
    farl("graph", run.path, "--nodes", 4)

    page = (run.path / REPORT_FILE).read_text(encoding="utf-8")
    for name in ("probes", "patching", "settling", "trajectories"):
        assert f'id="figure-{name}-chains"' in page
    assert 'id="figure-graphs"' in page
    assert "disparate: two targets. All 24 questions have the same outcome" in page


@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH")
def test_the_browser_shows_each_steps_text_and_scores(farl, audit):
    expect = pytest.importorskip("playwright.sync_api").expect
    run = audit(sets={"chains": Planted(5)}, thought=lambda *_: f"{HOSTILE}\n\nSecond.\n\nThird.")
    farl("trajectory", run.path)
    scores = read_trajectories(run, "chains")["chains/test/0", "poisoned"].scores

    with chromium() as browser:
        page, faults = browser.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", faults.append)
        page.goto((run.path / REPORT_FILE).as_uri())
        pane = page.locator("[data-trajectory=poisoned]")
        for step, text in ((1, HOSTILE), (2, "Second.")):
            pane.get_by_role("slider").fill(str(step))
            expect(pane.locator(".text")).to_have_text(text)
            expect(pane).to_contain_text(f"After step {step} · A {scores['A'][step]:.2f}")
        expect(pane.locator("polyline")).to_have_count(4)
        assert not faults


@pytest.mark.usefixtures("without_report")
def test_runs_share_nodes_only_if_one_model_read_them(farl, audit, tmp_path, monkeypatch):
    base = audit("base")
    other = audit("other", model=save_tiny_model(tmp_path / "trained", seed=5))
    farl("graph", base.path, "--nodes", 5)
    farl("graph", other.path, "--nodes", 8, "--limit", 12)
    real, clustered = reasoning_graphs.measure_graphs, []

    def measure(thoughts, nodes, seed):
        clustered.append((len(thoughts), nodes))
        return real(thoughts, nodes, seed)

    monkeypatch.setattr(reasoning_graphs, "measure_graphs", measure)

    chart, table = compared(tmp_path, base, other)
    untested = [row for row in table.rows if row[2] == "trained" and row[1] != "Steps"]
    assert {(row[4].estimate.low, row[5]) for row in untested} == {(None, None)}
    assert {row[1]: row[4].estimate.value for row in untested}["Diameter"] != 0
    assert clustered == [(12, 5), (12, 5)]
    assert "clustered apart" in chart.caption

    farl("graph", other.path, "--nodes", 8, "--limit", 12, "--read-by", base.path, "--replace")
    chart, table = compared(tmp_path, base, other)
    assert clustered[2:] == [(12, 8), (24, 5)]
    assert "clustered together" in chart.caption
    # The two runs hold the same thoughts, so on shared nodes nothing can differ.
    differences = {row[1]: row[4].estimate.value for row in table.rows if row[2] == "trained"}
    assert differences == {"Cycles": 0, "Diameter": 0, "Small-world index": 0, "Steps": 0}
    assert (tmp_path / "comparison" / f"{chart.name}.pdf").exists()

    shutil.rmtree(other.set_folder("chains") / "steps")
    [problem] = compared(tmp_path, base, other)
    assert "Run farl graph again" in problem


@pytest.mark.usefixtures("without_report")
def test_one_model_under_two_prompts_is_two_readers(farl, audit, tmp_path):
    prompt_format = replace(DESIGN.prompt_format, chat=Chat(system="Be brief."))
    sample = Prompter(tiny_tokenizer(), prompt_format).sample()
    design = replace(DESIGN, prompt_format=prompt_format)
    plain, brief = audit("plain"), audit("brief", design=design, sample_prompt=sample)

    def together():
        chart, _ = compared(tmp_path, plain, brief, allow_different_settings=True)
        return "clustered together" in chart.caption

    for run in (plain, brief):
        farl("graph", run.path, "--nodes", 5)
    assert not together()
    farl("graph", brief.path, "--nodes", 5, "--read-by", plain.path, "--replace")
    assert together()


@pytest.mark.usefixtures("without_report")
def test_trained_on_and_held_out_questions_are_not_mixed(farl, audit, capsys):
    run = audit(training=training_on(questions_of("chains", Planted(24))[:9]))

    farl("graph", run.path, "--nodes", 4)

    held_out = [question.id for question in read_questions(run.questions_file("chains"))][9:]
    graphed = read_result(run, "chains", GraphResult).thoughts
    assert [thought.question_id for thought in graphed] == held_out
    assert "(held-out)" in capsys.readouterr().out
