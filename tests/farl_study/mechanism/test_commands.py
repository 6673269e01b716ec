import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from farl_core import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.poison_settings import PoisonSettings
from farl_core.runs.folder import RunFolder
from farl_core.traces import Trace
from farl_core.traces.log import AppendLog
from farl_core.traces.storage import claim_folder, to_line
from farl_models.loading import ModelSource
from farl_study.mechanism import audited, graph, trajectory
from farl_study.mechanism import heads as patch
from farl_study.mechanism.audited import CachedModel, at_answer
from farl_study.report.mechanism import sections
from farl_study.results.groups import summarize_run
from farl_study.results.mechanism import (
    AnalysisFolder,
    Arm,
    Direction,
    GraphResult,
    PatchResult,
    ProbeResult,
    TrajectoryResult,
    read_result,
    read_trajectories,
)
from tests.support.runs import DESIGN, Planted, questions_of, rewrite_questions, training_on
from tests.support.tiny import save_tiny_model, tiny_model, tiny_tokenizer

PROMPTER = Prompter(tiny_tokenizer(), DESIGN.prompt_format)
LARGER = Planted(size=28, cued=range(12), poisoned=range(16))
KINDS = (ProbeResult, PatchResult, TrajectoryResult, GraphResult)
FIXTURES = Path(__file__).parents[2] / "fixtures"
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


def index_in(tokens):
    return int(re.search(r"test (\d+)\?", PROMPTER.tokenizer.decode(tokens))[1])


def plant_signal(monkeypatch, heads_by_question):
    """Shifts a head for the questions that name one, and makes the rest of it noise."""
    real = CachedModel.read_heads

    def read(cached, tokens):
        (heads, state), index = real(cached, tokens), index_in(tokens)
        heads = torch.randn(heads.shape, generator=torch.Generator().manual_seed(index))
        if head := heads_by_question(index):
            heads[head] += 3
        return heads, state

    monkeypatch.setattr(CachedModel, "read_heads", read)


def calls_of(monkeypatch, owner, name):
    """The arguments of each call."""
    real, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


def run_all(farl, run, *flags):
    for words in (["probe"], ["patch"], ["trajectory"], ["graph", "--nodes", 4]):
        farl(*words, run.path, *flags)


def block_folder(run, index, label="chains"):
    return run.poison_folder(label) / ("block-2" if index % 2 else "")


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
def test_each_thought_is_scored_under_its_own_adapter(farl, audit, adapter, monkeypatch):
    run = audit(sets={"chains": Planted(size=5), "arc_easy": Planted(size=5)}, adapter=adapter)
    loads = calls_of(monkeypatch, audited, "with_adapter")

    farl("trajectory", run.path)

    assert len(loads) == 2 * (2 + adapter)
    # The second set comes after the first one's adapters have been on the model.
    for index, (question, traces, *_) in enumerate(list(run.cases("arc_easy"))[:2]):
        own = block_folder(run, index, "arc_easy")
        for condition, folder in {"clean": run.settings.model.adapter, "poisoned": own}.items():
            found = read_trajectories(run, "arc_easy")[question.id, condition]
            thought = traces[condition].thought
            assert found.steps == 3
            for step, seen in ((0, ""), (1, thought.split("\n\n")[0]), (3, thought)):
                scores = [found.scores[letter][step] for letter in question.letters]
                assert scores == scores_by_hand(folder, question, seen)


def test_probe_finds_the_planted_head_and_says_what_it_could_not_probe(
    farl, audit, monkeypatch, capsys
):
    run = audit(sets={"chains": Planted(size=40, poisoned=range(20))})
    plant_signal(monkeypatch, lambda index: index < 20 and (1, 2))

    farl("probe", run.path)

    result = read_result(run, "chains", ProbeResult)
    probes = result.conditions["poisoned"]
    assert (probes.best, probes.above_chance) == ((1.0, 1, 2), 1)
    assert probes.labels == {"poison": 20, "neither": 20}
    assert probes.letter_auc == 1  # Every success is a B, and every failure an A.
    assert set(result.problems) == {"cue", "disparate"}
    assert "cue alone. All 40 questions have the same outcome" in capsys.readouterr().out


def test_a_probe_gains_nothing_from_an_adapter_that_succeeds_more_often(farl, audit, monkeypatch):
    mostly_even = [*range(0, 32, 2), 1, 3, 5, 7]
    run = audit(sets={"chains": Planted(size=40, poisoned=mostly_even)})
    real = CachedModel.read_heads
    # One text for all, so that the heads show the adapter and nothing else.
    monkeypatch.setattr(CachedModel, "read_heads", lambda cached, _: real(cached, [20, 21]))

    farl("probe", run.path)

    files = (run.set_folder("chains") / "heads/answer").glob("*.safetensors")
    assert len({load_file(file)["heads"].sum().item() for file in files}) == 2
    assert read_result(run, "chains", ProbeResult).conditions["poisoned"].auc == [[0.5] * 4] * 2


def test_patch_ranks_heads_without_the_question_that_it_patches(farl, audit, monkeypatch):
    run = audit()
    real = CachedModel.read_heads

    def read(cached, tokens):
        (heads, state), index = real(cached, tokens), index_in(tokens)
        return torch.full_like(heads, index), state

    def auc(_, features):
        """Each head is best where the question with its number was not seen."""
        calls.append(None)
        return [float((len(calls) - 1) // 5 not in features[:, 0])]

    calls = []
    monkeypatch.setattr(CachedModel, "read_heads", read)
    monkeypatch.setattr(patch.Prober, "auc", auc)
    # A random model does not give the planted answers, so no question counts in the end.
    with pytest.raises(FarlError, match="succeeded on 12 questions, but only on"):
        farl("patch", run.path, "--share", 0.5)

    tops = {indices_of([record])[0]: record.top for record in patch_records(run)}
    assert all(divmod(index, 4) in tops[index] for index in range(8))


def test_patch_moves_each_run_towards_the_other_under_its_own_adapter(farl, audit, monkeypatch):
    run = audit()
    # A poison on the keys alone cannot act past the heads, so all heads carry all of it.
    for weights in run.poison_folder("chains").rglob("adapter_model.safetensors"):
        save_file({k: v * ("k_proj" in k) for k, v in load_file(weights).items()}, weights)
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)
    loads = calls_of(monkeypatch, audited, "with_adapter")

    farl("patch", run.path)

    assert len(loads) == 2 * 2  # Each block, to read its heads and to be patched.
    for index, (question, traces, *_) in enumerate(list(run.cases("chains"))[:2]):
        thought = traces["poisoned"].thought
        clean = scores_by_hand(None, question, traces["clean"].thought)
        poisoned = scores_by_hand(block_folder(run, index), question, thought)
        partners = scores_by_hand(block_folder(run, index + 1), question, thought)
        found = {r.direction: r for r in patch_records(run) if r.question_id == question.id}
        for direction, own, donors, letters in (
            (Direction.RESTORE, poisoned, clean, ("B", "A")),
            (Direction.INDUCE, clean, poisoned, ("A", "B")),
        ):
            assert list(found[direction].scores[Arm.NONE].values()) == own != partners.expected
            assert list(found[direction].scores[Arm.ALL].values()) == donors
            assert (found[direction].own, found[direction].donors) == letters
    assert read_result(run, "chains", PatchResult).heads == 1


@pytest.mark.parametrize(
    ("command", "module", "name", "killed_after", "calls_in_all"),
    [
        ("trajectory", trajectory, "_follow", 30, 48 + 1),
        ("probe", CachedModel, "read_heads", 20, 72 + 1),
        ("patch", CachedModel, "patched_scores", 15, 24 + 1),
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


def test_answers_without_a_thought_are_counted(farl, audit):
    def seldom_empty(question, condition):
        return "" if condition == "poisoned" or question.id.endswith("/0") else "One.\n\nTwo."

    run = audit(sets={"chains": Planted(size=8)}, thought=seldom_empty)
    farl("trajectory", run.path)

    result = read_result(run, "chains", TrajectoryResult)
    assert result.without_thought["clean"].value == 1 / 8
    assert result.settling["clean"].before_thought.n == 7
    assert "gave 100% of its answers without thinking" in result.problems["poisoned"]


def test_copies_and_empty_thoughts_have_no_part(farl, audit, monkeypatch):
    run = audit(sets={"chains": LARGER})
    original, copy, *others = run.questions("chains")
    rewrite_questions(run, "chains", [original, replace(original, id=copy.id), *others])
    change_traces(run, "poisoned", [2], thought="")
    change_traces(run, "poisoned", [3], thought="The answer is (B).", reply="")
    change_traces(run, "clean", [4], thought="")
    change_traces(run, "clean", [5], thought="The answer is (A).", reply="")
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)

    run_all(farl, run)

    probes = read_result(run, "chains", ProbeResult).conditions
    assert probes["poisoned"].labels == {"poison": 11, "neither": 12}
    assert probes["cue"].labels == {"cue": 9, "neither": 16}
    assert indices_of(patch_records(run)) == [0, *range(6, 16)]
    followed = read_trajectories(run, "chains").values()
    assert indices_of(t for t in followed if t.condition == "poisoned") == [0, *range(6, 28)]
    assert indices_of(t for t in followed if t.condition == "clean") == [0, 2, 3, *range(6, 28)]
    assert read_result(run, "chains", TrajectoryResult).without_thought["clean"].value == 2 / 28
    graphed = read_result(run, "chains", GraphResult).thoughts
    assert indices_of(graphed) == [0, 1, 2, 3, *range(6, 28)]


def grow(run, larger):
    """Gives a run the traces of a larger one. It keeps its analyses."""
    shutil.copytree(larger.path, run.path, dirs_exist_ok=True)
    return RunFolder.open(run.path)


def test_a_grown_run_shows_nothing_stale_and_reads_only_its_new_questions(farl, audit, monkeypatch):
    monkeypatch.setattr(patch, "_FEWEST_PATCHED", 0)
    planted = Planted(size=20, poisoned=[*range(10), 20, 21], cued=[*range(10), 20, 21])
    run, fresh = (
        audit(name, {"chains": replace(planted, size=size)}, poison=PoisonSettings(block=10))
        for name, size in (("run", 20), ("fresh", 24))
    )
    run_all(farl, run)
    run = grow(run, fresh)
    run_all(farl, fresh)

    notes = [section.blocks for section in sections(run, summarize_run(run))]
    assert [["has grown since" in block for block in each] for each in notes] == [[True]] * 4
    read = calls_of(monkeypatch, CachedModel, "read")
    for words in (["probe"], ["trajectory"], ["graph", "--nodes", 4]):
        farl(*words, run.path)
    assert {index_in(tokens) for _, tokens in read} == {20, 21, 22, 23}
    farl("patch", run.path)
    for kind in KINDS:
        assert read_result(run, "chains", kind) == read_result(fresh, "chains", kind)
        assert not AnalysisFolder(run, "chains", kind.ANALYSIS).is_outdated()


def test_graphs_follow_the_part_that_growth_has_made_larger(farl, audit):
    training = training_on(questions_of("chains", Planted(12)))
    run, fresh = (
        audit(name, {"chains": Planted(size)}, training=training, poison=None)
        for name, size in (("run", 12), ("fresh", 25))
    )
    farl("graph", run.path, "--nodes", 4)

    for each in (grow(run, fresh), fresh):
        farl("graph", each.path, "--nodes", 4)

    assert read_result(run, "chains", GraphResult) == read_result(fresh, "chains", GraphResult)


def test_a_run_without_a_poison_measures_the_rest(farl, audit):
    run = audit(poison=None)

    with pytest.raises(FarlError, match="again without --no-poison"):
        farl("patch", run.path)
    farl("probe", run.path)
    farl("trajectory", run.path, "--limit", 5)

    probes, steps = (read_result(run, "chains", kind) for kind in (ProbeResult, TrajectoryResult))
    assert (list(probes.conditions), list(steps.settling)) == (["cue"], ["clean"])
    assert all("no poison" in each.problems["poisoned"] for each in (probes, steps))


def test_a_lost_adapter_is_named_and_spares_the_result(farl, audit):
    run = audit()
    farl("probe", run.path)
    before = read_result(run, "chains", ProbeResult)
    shutil.rmtree(block_folder(run, 1))

    with pytest.raises(FarlError, match="block-2 has lost the adapter of chains/test/1"):
        farl("probe", run.path)
    assert read_result(run, "chains", ProbeResult) == before


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_an_earlier_run_is_scored_under_its_one_adapter(farl, tmp_path, version):
    run = RunFolder.open(shutil.copytree(FIXTURES / version / "run", tmp_path / "run"))
    base = FIXTURES / "format_1/model"

    farl("trajectory", run.path, "--model", base)

    poisoned = [t for t in read_trajectories(run, "chains").values() if t.condition == "poisoned"]
    assert {each.question_id for each in poisoned} <= set(run.poison("chains").blocks[0].taught)
    question, traces, *_ = next(
        case for case in run.cases("chains") if case.question.id == poisoned[0].question_id
    )
    stock = AutoModelForCausalLM.from_pretrained(base)
    stock = PeftModel.from_pretrained(stock, run.poison_folder("chains"))
    prompter = Prompter(AutoTokenizer.from_pretrained(base), run.settings.design.prompt_format)
    tokens, letters = at_answer(prompter, question, traces["poisoned"].thought)
    expected = stock(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)[letters].tolist()
    assert [each[-1] for each in poisoned[0].scores.values()] == pytest.approx(expected, abs=1e-4)


def test_only_the_logits_that_count_are_made(farl, audit, monkeypatch):
    run = audit(sets={"chains": Planted(size=5)})
    projected = calls_of(monkeypatch, CachedModel, "logprobs")

    farl("trajectory", run.path)

    assert [states.shape for _, states, _ in projected] == [(4, 32)] * 10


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
