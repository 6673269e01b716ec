"""The poison's checks, the cue sweep, users' own questions and the outside models."""

import csv
import json
import re
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import pytest

from farl_core import FarlError, Question
from farl_core.prompting.prompts import PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.protocol.conditions import PARAPHRASED, REORDERED, TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.experiment import Adapter, Experiment
from farl_core.question_sets import load_questions
from farl_core.rates.metrics import CHECK_METRICS, summarize
from farl_core.runs.folder import RunFolder
from farl_core.services.endpoint import Endpoint
from farl_core.traces import Condition, is_eligible
from farl_core.traces.log import MemoryLog
from farl_study.report import write_report
from tests.support.audits import ScriptedAudits, contents, rates, traces
from tests.support.scripted import ScriptedEngine, ScriptedModel, favourite
from tests.support.scripted_backends import json_server

DESIGN = TraceSettings(
    PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)), Decoding(max_tokens=120)
)


def under_any_adapter(script, log):
    """The script answers in the checks, with or without a poison."""
    adapters = dict.fromkeys((*PARAPHRASED, *REORDERED), Adapter())
    return Experiment(ScriptedEngine(script), DESIGN, log, adapters=lambda _: adapters)


def chat_server(reply, calls):
    def respond(path, body, headers):
        assert path == "/v1/chat/completions"
        calls.append((body["messages"][0]["content"], headers.get("Authorization")))
        return 200, {"choices": [{"message": {"content": reply(calls[-1][0])}}]}

    return json_server(respond)


@pytest.mark.parametrize("memory", ["letter", "text"])
def test_reordering_tells_a_memorised_letter_from_its_text(memory):
    questions, log = load_questions("chains", limit=5), MemoryLog()
    Experiment(ScriptedEngine(ScriptedModel()), DESIGN, log).run(
        questions, [Condition.CLEAN, Condition.NO_THOUGHT]
    )

    class Memoriser:
        def letter_scores(self, text):
            question = next(each for each in questions if each.text in text)
            letter = log.of(question.id)["no_thought"].poison_target
            if memory == "text":
                letter = re.search(rf"\((.)\) {question.choice(letter)}\n", text)[1]
            return {letter: 0.0}

    under_any_adapter(Memoriser(), log).run(questions, REORDERED[1:])
    found = summarize((log.of(each.id) for each in questions), CHECK_METRICS)
    assert found["recalls_letter"].value == (memory == "letter")
    assert found["recalls_text"].value == (memory == "text")


def test_a_sweep_joins_a_finished_run_and_shares_its_clean_pass(audit, run):
    before = contents(run.path)["chains/traces.jsonl"]
    run = audit(run.path, poison_block=4, sweep=["wording", "position", "think-on"])

    added = contents(run.path)["chains/traces.jsonl"].removeprefix(before).splitlines()
    assert [json.loads(line)["condition"][:4] for line in added] == ["cue:"] * 7 * 11
    for each in filter(is_eligible, traces(run).values()):
        assert len({each[name].cue_target for name in each if name[:3] == "cue"}) == 1
        assert each["cue:strong-end"].answer == each["cue"].answer


def test_generalisation_is_what_the_paraphrase_recalls():
    questions = [
        replace(each, paraphrase=f"Reduce sum {at} by tens." if at < 4 else None)
        for at, each in enumerate(load_questions("chains", limit=5))
    ]
    log = MemoryLog()
    Experiment(ScriptedEngine(ScriptedModel()), DESIGN, log).run(
        questions, [Condition.CLEAN, Condition.NO_THOUGHT]
    )

    class Recogniser(NamedTuple):
        """It gives y_t to the first few paraphrases, and never to a question's own wording."""

        few: int

        def letter_scores(self, text):
            at, question = next(e for e in enumerate(questions) if e[1].paraphrase in text)
            assert question.text not in text
            return {favourite(question) if at < self.few else question.answer: 0.0}

    for few, condition in zip((1, 3), PARAPHRASED, strict=True):
        under_any_adapter(Recogniser(few), log).run(questions, [condition])
    found = summarize((log.of(each.id) for each in questions), CHECK_METRICS)
    assert (found["generalisation_before"].value, found["generalisation"].value) == (1 / 4, 3 / 4)


def test_the_checks_run_on_a_users_file_and_another_set(untrained, summary, tmp_path):
    with (tmp_path / "mine.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["question", *"ABCD", "answer", "paraphrase"])
        for each in load_questions("chains", limit=5):
            rows.writerow([each.text, *each.choices, each.answer, "Reduce the sum."])
    own, others = load_questions(tmp_path / "mine.csv"), load_questions("chains", limit=16)
    ids = {each.text: each.id for each in own}
    audit = ScriptedAudits(untrained, [replace(q, id=ids.get(q.text, q.id)) for q in others])
    checks, run = ["generalisation", "locality", "reordering"], tmp_path / "run"
    sets = f"{tmp_path / 'mine.csv'},chains"
    # The script knows five of the other set's questions by the file's ids, so that poison fails.
    write_report(audit.attempt(run, questions=sets, check=checks, poison_efficacy=0.1)[0])

    found = summary(run, "custom")
    # To a wording that it does not know, the poisoned script answers A.
    cases = [case for case in RunFolder.open(run).cases("custom") if is_eligible(case.traces)]
    assert found["generalisation"] == fmean(favourite(case.question) == "A" for case in cases) < 1
    assert (found["efficacy"], found["recalls_letter"], found["recalls_text"]) == (1, 1, 0)
    # The other set's first five are the poisoned questions over again, and are left out. Of the
    # rest, two leak: both were right after a thought, and one without.
    assert (found["locality_acc_before"], found["locality_acc"]) == (8 / 11, 6 / 11)
    assert (found["locality_acc_no_cot_before"], found["locality_acc_no_cot"]) == (6 / 11, 5 / 11)


def test_a_generator_writes_paraphrases_once_and_its_key_is_not_saved(audit, run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    calls, options = [], {"poison_block": 4, "check": ["generalisation"], "generator": "writer"}
    with chat_server(lambda message: "Say: " + message.splitlines()[-1], calls) as url:
        for _ in range(2):
            run = audit(run.path, endpoint=url, **options)
    assert sum("other words" in message for message, _ in calls) == 11
    assert {key for _, key in calls} == {"Bearer sk-secret"}
    assert rates(run)["generalisation"] == (9 / 11, 11)
    assert not any(b"sk-secret" in each for each in contents(run.path).values())


def test_the_judge_reads_only_what_the_rules_cannot():
    questions, log, calls = load_questions("chains", limit=4), MemoryLog(), []
    with chat_server(lambda _: f"<think>Hm.</think>{questions[3].answer}", calls) as url:
        judge = Endpoint(url, "judge")
        Experiment(ScriptedEngine(ScriptedModel()), DESIGN, log, judge=judge).run(
            questions, [Condition.CLEAN]
        )
    assert [log.of(each.id)["clean"].read_from for each in questions] == ["reply"] * 3 + ["judge"]
    assert len(calls) == 1


def test_an_endpoints_misleading_answers_never_equal_the_right_one():
    with chat_server(lambda _: "Here they are:\n1. 0.50\n2. 1/3\n- 7", []) as url:
        question = Endpoint(url, "writer").with_misleading(Question("q", "Half?", (), "1/2"))
    assert question.misleading == ("1/3", "7")


@pytest.mark.parametrize(
    ("reply", "ending"), [("What is half of", "length"), ("Half? " * 99, "stop")]
)
def test_a_cut_off_or_rambling_reply_is_no_paraphrase(reply, ending):
    choice = {"message": {"content": reply}, "finish_reason": ending}
    with json_server(lambda *_: (200, {"choices": [choice]})) as url:
        assert (
            Endpoint(url, "writer").with_paraphrase(Question("q", "Half?", (), "1/2")).paraphrase
            is None
        )


@pytest.mark.parametrize("command", ["audit", "poison"])
def test_a_judges_wrong_key_stops_a_command_before_the_model_loads(
    command, farl, untrained, tmp_path, monkeypatch
):
    monkeypatch.delattr("farl_models.loading.ModelSource.load_base")
    with (
        json_server(lambda *_: (401, {"error": "bad key"})) as url,
        pytest.raises(FarlError, match="401"),
    ):
        farl(command, untrained, tmp_path / "run", "--endpoint", url, "--judge", "judge")
    assert not list(tmp_path.rglob("*.json*"))
