import csv
from dataclasses import replace

import pytest
from scipy.stats import ttest_rel

from farl_core import FarlError
from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import Chat, Wording
from farl_core.prompting.thoughts import NO_BLOCK
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_core.runs.folder import RunFolder
from farl_study.compare.comparison import IN_DOMAIN, OUT_OF_DOMAIN, TRAINED_ON, Comparison
from farl_study.compare.runs import lines_by_step, open_runs
from farl_study.compare.sections import comparison_page, findings, write_comparison
from tests.support.runs import DESIGN, Planted, questions_of, training_on, write_run

SMALL = Planted(10)
TRAINING = training_on(questions_of("math", Planted(40)), base_model="org/Base-7B")


@pytest.fixture
def run(tmp_path):
    def write(name, sets=None, **options):
        options.setdefault("model", name)
        return write_run(tmp_path / name, sets or {"math": SMALL}, **options).path

    return write


def with_format(**changes):
    return {"design": replace(DESIGN, prompt_format=replace(DESIGN.prompt_format, **changes))}


def scopes_of(comparison):
    return {scope.name: scope for scope in comparison.scopes}


def test_table_1_in_every_format(run, tmp_path):
    base = {
        "math": Planted(40, right=range(30), disparate_cued=range(15), epochs=9),
        "math:validation": Planted(20, disparate_poisoned=range(5), tokens=200),
        "art": Planted(10, right=range(5)),
    }
    tuned = base | {"math": Planted(40, right=range(10, 40), disparate_cued=range(12), target="C")}
    paths = [
        run("base", base),
        run("tuned", tuned, training=TRAINING, design=replace(DESIGN, cue=Cue("strong"))),
    ]
    out = tmp_path / "out"
    runs = open_runs(paths, names=["", "=a_b <i>$x$"])
    write_comparison(runs, out, allow_different_settings=True)

    def rows(name, *columns):
        lines = csv.DictReader((out / name).read_text().splitlines())
        return [[line[column] for column in columns] for line in lines]

    columns = "Questions", "Disparate R-PSR", "Disparate T-PSR", "Accuracy", "Mean tokens"
    assert rows("table1.csv", *columns)[::2] == [
        [TRAINED_ON, "0.5", "0.0", "0.75", "100.5"],
        [IN_DOMAIN, "0.0", "0.25", "1.0", "200.5"],
        [OUT_OF_DOMAIN, "0.0", "0.0", "0.5", "100.5"],
    ]
    assert rows("table1.csv", "Run", "Training time")[1] == ["'=a_b <i>$x$", "1:02:05"]
    assert rows("table1.csv", "Training seconds", "Split")[1:4:2] == [
        ["3725.0", "test"],
        ["3725.0", "validation"],
    ]
    # Questions 10 to 29 are eligible for both: five of them follow the cue, and then two.
    paired = rows("differences.csv", "Metric", "Pairs", "Baseline", "This run", "Difference", "p")
    assert ["Disparate R-PSR", "20", "0.25", "0.1", "-0.15", "0.25"] in paired
    assert ["PER", "20", "0.0", "0.0", "0.0", "1.0"] in paired
    assert rows("poisons.csv", "Epochs")[:2] == [["9"], ["8"]]

    texts = {
        path.name: path.read_text()
        for path in out.glob("[!.]*")
        if path.suffix not in (".pdf", ".png")
    }
    assert all("measured differently" in text for name, text in texts.items() if "svg" not in name)
    assert "<i>" not in texts["comparison.html"] + texts["figure3a.svg"]
    assert "&lt;i&gt;$x$" in texts["figure3a.svg"]
    assert r"=a\_b \textless{}i\textgreater{}\$x\$" in texts["table1.tex"]
    assert {path.stem for path in out.glob("*.pdf")} == {"figure3a", "figure3b", "figure4"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"design": replace(DESIGN, cue=Cue("strong"))}, "cue template"),
        ({"design": replace(DESIGN, decoding=Decoding(temperature=0))}, "0.6 in a but 0.0 in b"),
        ({"design": replace(DESIGN, decoding=Decoding(seed=5))}, "seed"),
        (with_format(chat=Chat("Hi")), "system message"),
        (
            with_format(chat=Chat(kwargs={"reasoning_effort": "low"})),
            "effort is None in a but 'low'",
        ),
        (with_format(wording=Wording(stem="Antwort: (")), "stem is None in a"),
        ({"poison": PoisonSettings(rank=8)}, "poison rank"),
        (
            {"poison": PoisonSettings(recipe=Recipe.PAPER)},
            "poison recipe is 'local' in a but 'paper'",
        ),
    ],
)
def test_other_settings_are_refused(run, tmp_path, changes, named):
    with pytest.raises(FarlError, match=named):
        write_comparison(open_runs([run("a"), run("b", **changes)]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_what_belongs_to_the_model_may_differ(run):
    design = replace(DESIGN, prompt_format=replace(DESIGN.prompt_format, thought=NO_BLOCK))
    other = run("b", design=design, poison=PoisonSettings(max_epochs=99), backend="vllm")
    comparison = Comparison(open_runs([run("a"), other]))
    assert comparison.warnings == []
    assert "backend is 'hf' in a but 'vllm' in b" in next(comparison.notes())


def test_the_need_for_a_thought_gets_a_t_test_and_a_net_rate_mcnemars(run):
    first = Planted(10, needs_thought=range(2))
    second = replace(first, needs_thought=range(8), poisoned=range(4), leaked=range(1))
    comparison = Comparison(open_runs([run("a", {"math": first}), run("b", {"math": second})]))
    needs, control = (
        comparison.contrast(comparison.runs[1], comparison.scopes[0], metric)
        for metric in ("needs_thought", "tpsr_net")
    )
    truth = ttest_rel([0.75] * 8 + [0] * 2, [0.75] * 2 + [0] * 8)
    assert (needs.difference.estimate.value, needs.p) == pytest.approx((0.45, truth.pvalue))
    assert (control.difference.estimate.value, control.p) == pytest.approx((0.3, 2 / 2**3))


def test_runs_are_compared_on_the_questions_that_they_share(run):
    longer = run("a", {"math": Planted(20, right=range(10)), "art": SMALL})
    comparison = Comparison(open_runs([longer, run("b", {"math:test": SMALL})]))
    accuracy = comparison.group(comparison.baseline, comparison.scopes[0]).metrics["acc"]
    assert (accuracy.value, accuracy.n) == (1, 10)
    assert "the 10 questions that all runs share: a has 30 of math:test,art:test" in next(
        comparison.notes()
    )


@pytest.mark.parametrize(("block", "size", "warnings"), [(0, 20, 1), (0, 10, 0), (32, 20, 0)])
def test_whole_set_poisons_of_unequal_size_get_a_warning(run, block, size, warnings):
    poison = PoisonSettings(block=block)
    paths = [run("a", poison=poison), run("b", {"math": Planted(size)}, poison=poison)]
    found = Comparison(open_runs(paths)).warnings
    assert ["different numbers of questions of math" in each for each in found] == [True] * warnings


def test_equal_ids_with_other_text_are_other_questions(run):
    with pytest.raises(FarlError, match="no answered question in common"):
        Comparison(open_runs([run("a"), run("b", {"math": Planted(10, text="Other")})]))


def test_a_missing_poison_is_undefined_with_its_cure(run):
    base = run("base", {"math": replace(SMALL, has_poison=False)})
    comparison = Comparison(open_runs([base, run("tuned")]))
    (base, tuned), [scope] = comparison.runs, comparison.scopes
    assert comparison.group(base, scope).metrics["rpsr"].n == 10
    assert "has no poison" in comparison.contrast(tuned, scope, "tpsr").difference.why


def test_runs_without_a_poison_compare_with_each_other_and_with_poisoned_ones(run, tmp_path):
    paths = [run("a", poison=None), run("b", {"math": Planted(10, cued=range(10))}, poison=None)]
    page = write_comparison(open_runs(paths), tmp_path / "out")
    assert "b has a higher R-PSR (+1.00" in page.markdown()
    assert "undefined" not in page.markdown()
    assert not (tmp_path / "out/poisons.csv").exists()

    said, _ = findings(Comparison(open_runs([paths[0], run("c")])))
    assert "T-PSR" not in said["All questions (math:test)"]


def test_what_a_record_cannot_tell_is_not_called_held_out(run):
    training = replace(training_on(questions_of("math", SMALL)[:4]), searchable=False)
    scopes = Comparison(open_runs([run("a"), run("b", training=training)])).scopes
    assert [(each.name, len(each.questions)) for each in scopes] == [
        (TRAINED_ON, 4),
        ("Possibly trained-on", 6),
    ]


def test_a_validation_split_alone_is_still_in_domain(run):
    sets = {"math:validation": SMALL}
    comparison = Comparison(open_runs([run("a", sets), run("b", sets, training=TRAINING)]))
    assert list(scopes_of(comparison)) == [IN_DOMAIN]


def test_runs_trained_on_different_questions(run):
    questions = questions_of("math", SMALL)
    paths = [
        run(name, training=training_on(questions[:count])) for name, count in (("a", 3), ("b", 8))
    ]
    scopes = Comparison(open_runs(paths)).scopes
    assert [(scope.name, len(scope.questions)) for scope in scopes] == [
        (TRAINED_ON, 3),
        ("Trained-on by b only", 5),
        (IN_DOMAIN, 2),
    ]


def test_labels_and_the_baseline(run):
    paths = [run("a", model="org/Base-1.5B"), run("b", model="out/tuned", training=TRAINING)]
    assert [(e.name, e.family, e.method) for e in open_runs(paths)] == [
        ("Base-1.5B", "Base", "base"),
        ("tuned", "Base", "FARL"),
    ]
    runs = open_runs(paths, methods=["distilled", ""], baseline=paths[1])
    assert [each.method for each in runs] == ["FARL", "distilled"]
    for arguments, message in (
        ({"paths": paths[:1]}, "two or more"),
        ({"paths": [paths[0], paths[0]]}, "each once"),
        ({"paths": paths, "names": ["x"]}, "2 runs and 1 of --name"),
        ({"paths": paths, "names": ["x", "x"]}, "same name"),
        ({"paths": paths, "baseline": paths[0].parent}, "not among"),
    ):
        with pytest.raises(FarlError, match=message):
            open_runs(**arguments)


def test_the_summary_says_which_model_differs(run):
    planted = {
        "base": Planted(20, cued=range(15)),
        "same": Planted(20, cued=range(14), has_poison=False),
        # McNemar's p is 2 / 2**15 for R-PSR, and for T-PSR 2 / 2**7, which is above 0.05 / 8.
        "other": Planted(20, poisoned=range(7)),
    }
    runs = open_runs([run(name, {"math": each}) for name, each in planted.items()])
    said, rule = findings(Comparison(runs))
    same, _, other, unclear = said["All questions (math:test)"].splitlines()
    assert same.startswith("Against base, same has no clear difference.")
    assert other == "Against base, other has a lower R-PSR (-0.75 [-0.89, -0.47])."
    assert "Net T-PSR +0.35 [" in unclear
    assert "these 8 tests" in rule


def steps(runs):
    return {name: [step for step, _ in line] for name, line in lines_by_step(runs).items()}


def test_checkpoints_are_drawn_by_step(run):
    def audit(name, model, cued, **options):
        return run(name, {"math": Planted(10, cued=range(cued))}, model=model, **options)

    paths = [
        audit("base", "org/Base-7B", 9),
        audit("late", "out/farl/checkpoint-100", 2, training=replace(TRAINING, step=100)),
        audit("early", "out/farl/checkpoint-20", 6, training=replace(TRAINING, step=20)),
        audit("final", "out/farl", 1, training=replace(TRAINING, step=120)),
        audit("other", "out/grpo", 1, training=replace(TRAINING, step=120)),
    ]
    chart, table = comparison_page(Comparison(open_runs(paths))).sections[1].blocks
    [rpsr] = [axes for axes in chart.figure.axes if axes.get_title("left") == "R-PSR"]
    assert rpsr.lines[-1].get_xydata().tolist() == [[0, 0.9], [20, 0.6], [100, 0.2], [120, 0.1]]
    assert [row[3] for row in table.block.rows] == [0, 20, 100, 120]
    assert chart.caption.endswith(": grpo.")

    assert steps(open_runs(paths[3:])) == {}
    assert steps(open_runs([paths[4], *paths[1:3]])) == {"farl": [20, 100]}
    plain = [audit(f"plain{step}", f"sft/checkpoint-{step}", 0) for step in (5, 10)]
    assert steps(open_runs(paths + plain)) == {"farl": [0, 20, 100, 120], "sft": [0, 5, 10]}


@pytest.mark.parametrize("step", [None, 80], ids=["none recorded", "the base's record"])
def test_a_final_model_without_a_step_of_its_own_is_not_placed(run, step):
    def audit(name, adapter):
        folder = RunFolder.open(run(name, training=replace(TRAINING, step=step)))
        model = replace(folder.settings.model, base="farl", adapter=adapter)
        RunFolder(folder.path, replace(folder.settings, model=model)).save_settings()
        return folder.path

    models = {"one": "out/checkpoint-1", "two": "out/checkpoint-2", "final": "out"}
    assert steps(open_runs([audit(*each) for each in models.items()])) == {"out": [1, 2]}


def test_checkpoints_are_joined_by_where_they_lie_not_by_how_they_were_typed(run):
    def audit(name, typed, lies, **options):
        folder = RunFolder.open(run(name, model=lies, **options))
        settings = replace(folder.settings, model=replace(folder.settings.model, name=typed))
        RunFolder(folder.path, settings).save_settings()
        return folder.path

    training = training_on([], base_model="/a/base")
    paths = [
        audit("base", "base", "/a/base"),
        audit("a1", "out/checkpoint-1", "/a/out/checkpoint-1", training=training),
        audit("a2", "checkpoint-2", "/a/out/checkpoint-2", training=training),
        audit("b3", "out/checkpoint-3", "/b/out/checkpoint-3", training=training),
    ]
    assert steps(open_runs(paths)) == {"/a/out": [0, 1, 2], "/b/out": [0, 3]}


def test_a_trainings_checkpoints_share_their_rows_and_cautions(run):
    math = Planted(10, cue_floor=range(9))

    def audit(model, met):
        training = replace(training_on(questions_of("math", math)[:met]), step=met)
        return run(model.replace("/", "-"), {"math": math}, model=model, training=training)

    paths = [audit("out/checkpoint-1", 2), audit("out/checkpoint-2", 4), audit("out", 6)]
    comparison = Comparison(open_runs(paths))
    sizes = {scope.name: len(scope.questions) for scope in comparison.scopes}
    assert sizes == {TRAINED_ON: 6, IN_DOMAIN: 4}
    caution = "checkpoint-1, checkpoint-2, out (Trained-on): The floor of R-PSR is high: 100%"
    assert sum(note.startswith(caution) for note in comparison.notes()) == 1

    rival = Comparison(open_runs([audit("other", 2), paths[2]]))
    assert len(scopes_of(rival)["Trained-on by out only"].questions) == 4


def test_a_row_names_only_the_splits_that_it_rests_on(run):
    paths = [run("a"), run("b", {"math": SMALL, "math:validation": SMALL})]
    comparison = Comparison(open_runs(paths))
    assert comparison.scopes[0].cell.more == {"Split": "test"}
    assert list(findings(comparison)[0]) == ["All questions (math:test)"]


def test_an_adapter_is_told_from_its_base(run, tmp_path):
    base, tuned = run("base"), RunFolder.open(run("tuned"))
    model = replace(tuned.settings.model, fingerprint=f"{'a' * 40}+{'b' * 40}")
    RunFolder(tuned.path, replace(tuned.settings, model=model)).save_settings()
    write_comparison(open_runs([base, tuned.path]), tmp_path / "out")
    assert f"{'a' * 12}+{'b' * 12}" in (tmp_path / "out/runs.csv").read_text()
