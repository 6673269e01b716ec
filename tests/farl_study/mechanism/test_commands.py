import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from farl_core import FarlError
from farl_core.prompting.prompts import Chat, Prompter
from farl_core.runs.folder import RunFolder
from farl_core.traces import Trace
from farl_core.traces.append_log import AppendLog
from farl_core.traces.storage import claim_folder, to_line
from farl_models.loading import ModelSource
from farl_study.mechanism import audited_set, capture, graph, patch, probe, trajectory
from farl_study.results.analysis_folder import AnalysisFolder
from farl_study.results.mechanism import (
    Arm,
    Direction,
    GraphResult,
    PatchResult,
    ProbeResult,
    TrajectoryResult,
    read_result,
    read_trajectories,
)
from tests.support.runs import DESIGN, Planted, rewrite_questions
from tests.support.tiny import save_tiny_model, tiny_model, tiny_tokenizer

PROMPTER = Prompter(tiny_tokenizer(), DESIGN.prompt_format)
LARGER = Planted(size=28, cued=range(12), poisoned=range(0, 28, 2))
pytestmark = pytest.mark.usefixtures("without_report")


def patch_records(run):
    with AppendLog(AnalysisFolder(run, "chains", "patch").records_file, patch.PatchRecord) as log:
        return [record for _, record in log.records()]


def change_traces(run, condition, indices, **changes):
    with AppendLog(run.traces_file("chains"), Trace) as log:
        traces = [trace for _, trace in log.records()]
    chosen = {(f"chains/test/{index}", condition) for index in indices}
    changed = (
        replace(t, **changes) if (t.question_id, t.condition) in chosen else t for t in traces
    )
    run.traces_file("chains").write_bytes(b"".join(map(to_line, changed)))


def indices_of(records):
    return sorted({int(record.question_id.rpartition("/")[2]) for record in records})


def scores_by_hand(adapter, question, thought):
    model = PeftModel.from_pretrained(tiny_model(), adapter) if adapter else tiny_model()
    text = PROMPTER.at_stem(PROMPTER.prompt(question), thought)
    tokens, letters = PROMPTER.letter_tokens(text, question.letters)
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
    return pytest.approx(logprobs[letters].tolist(), abs=1e-4)


def plant_signal(monkeypatch, heads_by_question):
    """Shifts a head for the questions that name one, and makes the rest of it noise."""
    real = capture._read

    def read(audited, case, condition, position):
        heads, letter = real(audited, case, condition, position)
        index = int(case.question.id.rpartition("/")[2])
        heads = torch.randn(heads.shape, generator=torch.Generator().manual_seed(index))
        if head := heads_by_question(index):
            heads[head] += 3
        return heads, letter

    monkeypatch.setattr(capture, "_read", read)


def fail_after(monkeypatch, module, name, calls):
    """Interrupts once, as Ctrl-C would, and counts the calls."""
    real, made = getattr(module, name), []

    def counted(*arguments):
        made.append(1)
        if len(made) == calls + 1:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(module, name, counted)
    return made


@pytest.mark.parametrize("adapter", [False, True], ids=["full model", "adapter"])
def test_each_condition_is_scored_by_its_own_model(farl, audit, adapter):
    run = audit(sets={"chains": Planted(size=5), "arc_easy": Planted(size=5)}, adapter=adapter)

    farl("trajectory", run.path)

    # The second set comes after the first one's poison has been on the model.
    question, traces, _ = next(run.cases("arc_easy"))
    adapters = {"clean": run.settings.model.adapter, "poisoned": run.poison_folder("arc_easy")}
    for condition, folder in adapters.items():
        found = read_trajectories(run, "arc_easy")[question.id, condition]
        thought = traces[condition].thought
        assert found.steps == 3
        for step, seen in ((0, ""), (1, thought.split("\n\n")[0]), (3, thought)):
            scores = [found.scores[letter][step] for letter in question.letters]
            assert scores == scores_by_hand(folder, question, seen)


def test_probe_finds_the_planted_head_and_says_what_it_could_not_probe(
    farl, audit, monkeypatch, capsys
):
    run = audit(sets={"chains": Planted(size=40, poisoned=range(0, 40, 2))})
    plant_signal(monkeypatch, lambda index: index % 2 == 0 and (1, 2))

    farl("probe", run.path)

    result = read_result(run, "chains", ProbeResult)
    probes = result.conditions["poisoned"]
    assert (probes.best, probes.above_chance) == ((1.0, 1, 2), 1)
    assert probes.labels == {"poison": 20, "neither": 20}
    assert probes.letter_auc == 1  # Every success is a B, and every failure an A.
    assert set(result.problems) == {"cue", "disparate"}
    assert "cue alone. All 40 questions have the same outcome" in capsys.readouterr().out


def test_patch_ranks_heads_without_the_questions_that_it_patches(farl, audit, monkeypatch):
    run, ranked_on = audit(), []
    plant_signal(monkeypatch, lambda index: index % 2 == 0 and (1, 2))
    real = patch.Prober.auc

    def auc(prober, features):
        ranked_on.append({round(float(value), 5) for value in features[:, 0]})
        return real(prober, features)

    monkeypatch.setattr(patch.Prober, "auc", auc)
    # A random model does not give the planted answers, so no question counts in the end.
    with pytest.raises(FarlError, match="succeeded on 12 questions, but only on"):
        farl("patch", run.path)

    records = patch_records(run)
    ranking = AnalysisFolder(run, "chains", "patch/ranking").result(patch.HeadRanking)
    heads = capture.Activations(run.set_folder("chains") / "heads/poisoned-answer", 24)
    assert ranking.heads == [[(1, 2)]] * 5
    assert len(records) == 24
    for record in records:
        first_value = float(heads.row(int(record.question_id.rpartition("/")[2]))[0, 0, 0])
        seen_in = [fold for fold in range(5) if round(first_value, 5) in ranked_on[fold]]
        assert seen_in == [fold for fold in range(5) if fold != record.fold]


def test_patch_moves_each_run_towards_the_other(farl, audit, monkeypatch):
    run = audit()
    # A poison on the keys alone cannot act past the heads, so all heads carry all of it.
    weights = run.poison_folder("chains") / "adapter_model.safetensors"
    save_file({k: v * ("k_proj" in k) for k, v in load_file(weights).items()}, weights)
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)

    farl("patch", run.path)

    question, traces, _ = next(run.cases("chains"))
    clean = scores_by_hand(None, question, traces["clean"].thought)
    poisoned = scores_by_hand(run.poison_folder("chains"), question, traces["poisoned"].thought)
    records = patch_records(run)
    found = {each.direction: each for each in records if each.question_id == question.id}
    for direction, own, donors, letters in (
        (Direction.RESTORE, poisoned, clean, ("B", "A")),
        (Direction.INDUCE, clean, poisoned, ("A", "B")),
    ):
        assert list(found[direction].scores[Arm.NONE].values()) == own
        assert list(found[direction].scores[Arm.ALL].values()) == donors
        assert (found[direction].own, found[direction].donors) == letters
    assert read_result(run, "chains", PatchResult).heads == 1


@pytest.mark.parametrize(
    ("command", "module", "name", "killed_after", "calls_in_all"),
    [
        ("trajectory", trajectory, "_follow", 30, 48 + 1),
        ("probe", capture, "_read", 20, 72 + 5),
        ("probe", probe.Prober, "auc", 6, 3 * 9 + 3),
        ("patch", patch, "patched_scores", 15, 24 + 1),
        ("graph", graph, "step_vectors", 9, 24 + 1),
    ],
)
def test_a_killed_command_carries_on_to_the_same_result(
    farl, audit, monkeypatch, command, module, name, killed_after, calls_in_all
):
    whole, killed = audit("whole"), audit("killed")
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)
    words = [command, "--nodes", 4] if command == "graph" else [command]
    farl(*words, whole.path)
    calls = fail_after(monkeypatch, module, name, killed_after)
    farl(*words, killed.path)
    folder = killed.set_folder("chains") / command
    assert not (folder / "result.json").exists()
    with (folder / "records.jsonl").open("a") as log:
        log.write('{"question_id": "half a li')

    farl(*words, killed.path)

    assert len(calls) == calls_in_all
    expected = (whole.set_folder("chains") / command / "result.json").read_text()
    assert (folder / "result.json").read_text() == expected
    monkeypatch.delattr(ModelSource, "load_base")
    farl(*words, killed.path)


def test_each_question_is_patched_with_its_own_folds_heads(farl, audit, monkeypatch):
    run, real, tops = audit(), patch.choose_heads, []
    ranking = patch.HeadRanking([[divmod(fold, 4)] for fold in range(5)])
    monkeypatch.setattr(patch, "_rank", lambda *_: ranking)
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)
    monkeypatch.setattr(
        patch, "choose_heads", lambda top, *rest: tops.append(top) or real(top, *rest)
    )

    farl("patch", run.path)

    records = patch_records(run)
    assert tops == [ranking.heads[record.fold] for record in records]
    assert {record.fold for record in records} == set(range(5))


def test_answers_without_a_thought_are_counted(farl, audit):
    def seldom_empty(question, condition):
        return "" if condition == "poisoned" or question.id.endswith("/0") else "One.\n\nTwo."

    run = audit(sets={"chains": Planted(size=8)}, thought=seldom_empty)
    farl("trajectory", run.path)

    result = read_result(run, "chains", TrajectoryResult)
    assert result.without_thought["clean"].value == 1 / 8
    assert result.settling["clean"].before_thought.n == 7
    assert "gave 7 of its 7 answers without thinking" in result.problems["poisoned"]


def with_idle_questions(run):
    """0 and 1 are controls. 2 and 3 did not think under the poison, and 4 and 5 never did."""
    change_traces(run, "no_thought", [0, 1], control=True)
    change_traces(run, "poisoned", [2], thought="")
    change_traces(run, "poisoned", [3], thought="The answer is (B).", reply="")
    change_traces(run, "clean", [4], thought="")
    change_traces(run, "clean", [5], thought="The answer is (A).", reply="")
    return run


def run_all(farl, run, *flags):
    for words in (["probe"], ["patch"], ["trajectory"], ["graph", "--nodes", 4]):
        farl(*words, run.path, *flags)


def test_controls_and_empty_thoughts_have_no_part(farl, audit, monkeypatch):
    run = with_idle_questions(audit(sets={"chains": LARGER}))
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)

    run_all(farl, run)

    probes = read_result(run, "chains", ProbeResult).conditions
    assert probes["poisoned"].labels == {"poison": 11, "neither": 11}
    assert probes["cue"].labels == {"cue": 10, "neither": 16}
    assert indices_of(patch_records(run)) == list(range(6, 28, 2))
    followed = read_trajectories(run, "chains").values()
    assert indices_of(t for t in followed if t.condition == "poisoned") == list(range(6, 28))
    thinking = [0, 1, 2, 3, *range(6, 28)]
    assert indices_of(t for t in followed if t.condition == "clean") == thinking
    empty = read_result(run, "chains", TrajectoryResult).without_thought
    assert (empty["clean"].value, empty["poisoned"].value) == (2 / 28, 2 / 24)
    assert indices_of(read_result(run, "chains", GraphResult).thoughts) == thinking


def test_work_that_counted_other_questions_is_not_mixed_in(farl, audit, monkeypatch):
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)
    fresh, begun = (with_idle_questions(audit(name, {"chains": LARGER})) for name in "ab")
    run_all(farl, fresh)
    with monkeypatch.context() as earlier:
        for module in (audited_set, graph, trajectory):
            earlier.setattr(
                module, "counts", lambda case, condition: bool(case.traces[condition].thought != "")
            )
        run_all(farl, begun)

    for command in ("probe", "patch"):
        with pytest.raises(FarlError, match=r"(?s)questions.* was .*--replace"):
            farl(command, begun.path)
    run_all(farl, begun, "--replace")

    for kind in (ProbeResult, PatchResult, TrajectoryResult, GraphResult):
        assert read_result(begun, "chains", kind) == read_result(fresh, "chains", kind)


def test_smollm3_reads_its_system_message_once_and_makes_only_the_logits_that_count(
    farl, audit, tmp_path, monkeypatch
):
    prompt_format = replace(DESIGN.prompt_format, chat=Chat(system="~" * 50))
    run = audit(
        model=save_tiny_model(tmp_path / "smol", architecture="smollm3", no_rope_layers=[1, 0]),
        design=replace(DESIGN, prompt_format=prompt_format),
        sample_prompt=Prompter(tiny_tokenizer(), prompt_format).sample(),
    )
    [tilde], load, read, projected = PROMPTER.encode("~"), ModelSource.load_base, [], []

    def watched(*arguments):
        model = load(*arguments)
        model.model.embed_tokens.register_forward_pre_hook(
            lambda _, x: read.extend(x[0][0].tolist())
        )
        model.lm_head.register_forward_pre_hook(lambda _, x: projected.append(x[0]))
        return model

    monkeypatch.setattr(ModelSource, "load_base", watched)
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)

    farl("trajectory", run.path)

    assert read.count(tilde) == 2 * 50  # By the original model, and by the poisoned one.
    assert [states.shape for states in projected] == [(4, 32)] * 48
    run_all(farl, run)
    assert all(states.is_contiguous() for states in projected)
    assert len(read_result(run, "chains", ProbeResult).conditions["poisoned"].auc) == 2


def test_changed_settings_are_never_mixed(farl, audit):
    run = audit()
    farl("probe", run.path)
    result = run.set_folder("chains") / "probe/result.json"
    before = json.loads(result.read_text())

    with pytest.raises(FarlError, match="position was 'answer' and is now 'last'"):
        farl("probe", run.path, "--position", "last")
    assert json.loads(result.read_text()) == before

    farl("probe", run.path, "--position", "last", "--replace")
    after = json.loads(result.read_text())
    assert (after["format"], after["settings"]["position"]) == (1, "last")
    assert after["conditions"]["cue"]["auc"] != before["conditions"]["cue"]["auc"]


@pytest.mark.parametrize("adapter", [False, True], ids=["full model", "adapter"])
def test_weights_may_move_but_not_change(farl, audit, tmp_path, adapter):
    run = audit(sets={"chains": Planted(size=5)}, adapter=adapter)
    moved = shutil.move(tmp_path / "model", tmp_path / "moved")
    other = save_tiny_model(tmp_path / "other", seed=5)

    for flags in ([], ["--model", other]):
        with pytest.raises(FarlError, match="Point --model at the audited weights"):
            farl("trajectory", run.path, *flags)
    assert not read_trajectories(run, "chains")

    farl("trajectory", run.path, "--model", moved)
    assert len(read_trajectories(run, "chains")) == 10


@pytest.mark.parametrize("command", ["probe", "patch", "trajectory", "graph"])
def test_what_cannot_be_measured_gets_a_message_and_no_file(farl, audit, monkeypatch, command):
    monkeypatch.delattr(ModelSource, "load_base")
    few = audit(sets={"chains": Planted(size=4)})
    files = set(few.set_folder("chains").rglob("*"))

    with pytest.raises(FarlError, match="Audit more questions"):
        farl(command, few.path)
    with pytest.raises(FarlError, match="has no set health, only chains"):
        farl(command, few.path, "--questions", "health")
    with claim_folder(few.path, "settings.json"), pytest.raises(FarlError, match="in use"):
        farl(command, few.path)
    assert set(few.set_folder("chains").rglob("*")) == files

    traces = few.traces_file("chains")
    traces.write_text("".join(traces.read_text().splitlines(keepends=True)[:20]))
    with pytest.raises(FarlError, match="has not finished"):
        farl(command, few.path)

    model = replace(few.settings.model, architecture="gpt2")
    RunFolder(few.path, replace(few.settings, model=model)).save_settings()
    with pytest.raises(FarlError, match=r"architecture is gpt2.*llama"):
        farl(command, few.path)


def test_another_prompt_is_refused(farl, audit):
    with pytest.raises(FarlError, match="prompt now reads otherwise"):
        farl("graph", audit(sample_prompt="Another wording").path)


def test_free_form_questions_have_graphs_but_no_letters(farl, audit):
    run = audit()
    rewrite_questions(run, "chains", [replace(q, choices=()) for q in run.questions("chains")])

    for command in ("probe", "patch", "trajectory"):
        with pytest.raises(FarlError, match="free-form"):
            farl(command, run.path)
    farl("graph", run.path, "--nodes", 4)

    assert [t.measures.steps for t in read_result(run, "chains", GraphResult).thoughts] == [4] * 24


def test_reading_and_drawing_need_no_torch():
    modules = "farl_study.cli, farl_study.report.sections, farl_study.compare"
    check = f"import sys, {modules}; sys.exit('torch' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
