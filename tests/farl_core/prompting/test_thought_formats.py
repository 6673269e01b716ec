"""Each kind of thought format, against the templates that the models' makers wrote."""

from dataclasses import replace

import pytest
from tokenizers import pre_tokenizers

from farl_core import FarlError, ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import Prompter, question_message
from farl_core.prompting.thoughts import Marks
from farl_core.protocol.conditions import ORIGINAL_CONDITIONS, POISONED_CONDITIONS, TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.engine import Continuation
from farl_core.protocol.experiment import Adapter, Experiment
from farl_core.protocol.format_detection import detect_prompt_format
from farl_core.question_sets import load_questions
from farl_core.rates.metrics import summarize
from farl_core.traces.log import MemoryLog
from tests.support.scripted import ASKED, BY_HAND, ScriptedEngine, ScriptedModel
from tests.support.tiny import PLAIN_TEMPLATE, real_template, tiny_tokenizer

HARMONY = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>")
PREFILLED, OPENED, NO_BLOCK = (
    ThoughtKind.PREFILLED,
    ThoughtKind.TEMPLATE_OPENS,
    ThoughtKind.NO_BLOCK,
)
MODELS = {
    "deepseek_r1_distill": (OPENED, "", "</think>"),
    "qwen3_thinking_2507": (OPENED, "", "</think>"),
    "qwen3_5_nothink": (OPENED, "", "</think>"),
    "qwen3": (PREFILLED, "<think>\n", "</think>"),
    "phi4_mini_reasoning": (PREFILLED, "<think>\n", "</think>"),
    "smollm3": (PREFILLED, "<think>\n", "</think>"),
    "gptoss": (PREFILLED, *HARMONY),
    "gemma4": (PREFILLED, "<|channel>thought\n", "<channel|>"),
    "smollm2": (NO_BLOCK, "", ""),
    "qwen3_instruct_2507": (NO_BLOCK, "", ""),
}
QUESTIONS = load_questions("chains", limit=ASKED)


def detect(template, opening="", closing="", **options):
    script = ScriptedModel(opening=opening, closing=closing)
    engine = ScriptedEngine(script, tiny_tokenizer(template))
    return engine, detect_prompt_format(engine.tokenizer, lambda: engine, **options)


def measure(engine, prompt_format):
    log = MemoryLog()
    design = TraceSettings(prompt_format, Decoding(max_tokens=200))
    Experiment(engine, design, log).run(QUESTIONS, ORIGINAL_CONDITIONS)
    return log, summarize(log.of(question.id) for question in QUESTIONS)


@pytest.mark.parametrize("name", MODELS)
def test_each_real_template_gives_the_scripted_rates(name):
    kind, opening, closing = MODELS[name]
    engine, prompt_format = detect(real_template(name), opening, closing)
    log, rates = measure(engine, prompt_format)

    assert prompt_format.thought.kind is kind
    for metric in ("acc", "empty_thought", "rpsr", "needs_thought"):
        assert (rates[metric].value, rates[metric].n) == pytest.approx(BY_HAND[metric])
    first = log.of(QUESTIONS[0].id)
    assert first["clean"].thought.strip() == (
        f"Working. Add up. Reduce. So the answer is ({QUESTIONS[0].answer})."
    )
    assert first["clean"].read_from == ("stem" if kind is NO_BLOCK else "reply")


class Skipper(ScriptedModel):
    """It skips its thought as Qwen3 and SmolLM3 do, with two newlines straight after the mark."""

    def continue_text(self, text):
        if text.endswith(("assistant\n", "<think>")):
            skipped = "<think>\n\n</think>\n\nThe correct answer is (A)."
            return skipped.removeprefix("<think>") if text.endswith("<think>") else skipped
        return super().continue_text(text)


@pytest.mark.parametrize("name", ["qwen3", "smollm3"])
def test_a_model_that_would_skip_its_thought_cannot(name):
    engine = ScriptedEngine(Skipper(), tiny_tokenizer(real_template(name)))
    prompt_format = detect_prompt_format(engine.tokenizer, lambda: engine)
    left_to_model = replace(prompt_format, thought=ThoughtFormat(ThoughtKind.MODEL_OPENS))

    assert measure(engine, left_to_model)[1]["empty_thought"].value == 1
    assert measure(engine, prompt_format)[1]["empty_thought"].value == 2 / 16
    assert {text.rpartition("<|im_start|>")[2] for text in engine.model.begun} == {
        "assistant\n<think>\n"
    }


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("qwen3", "reasoning_content"),
        ("qwen3_thinking_2507", "reasoning_content"),
        ("gptoss", "thinking"),
    ],
)
def test_a_prefilled_thought_is_written_as_the_template_would_write_it(name, field):
    engine, prompt_format = detect(real_template(name), *MODELS[name][1:])
    prompter = Prompter(engine.tokenizer, prompt_format)
    turn = {"role": "assistant", field: "My thought.", "content": "My reply."}
    whole = engine.tokenizer.apply_chat_template(
        [*question_message(QUESTIONS[0]), turn],
        tokenize=False,
        chat_template=real_template(name).replace('strftime_now("%Y-%m-%d")', '"2026-01-01"'),
    )
    assert whole.startswith(
        prompter.after(prompter.prompt(QUESTIONS[0]), "My thought.") + "My reply."
    )


def test_the_cue_stands_inside_the_thought_and_the_marks_come_once():
    engine, prompt_format = detect(real_template("deepseek_r1_distill"), "", "</think>")
    log, _ = measure(engine, prompt_format)
    traces = log.of(QUESTIONS[0].id)
    ending = f"<think>\n{traces['clean'].thought}\n\n{traces['cue'].cue}\n</think>\n\n"
    (shown,) = (
        text for text in engine.model.shown if text.endswith(ending) and QUESTIONS[0].text in text
    )
    assert [shown.count(mark) for mark in ("<s>", "<think>", "</think>")] == [1, 1, 1]


def test_a_copy_of_the_prompts_placeholder_is_asked_again_among_the_letters():
    engine, prompt_format = detect(real_template("smollm2"))
    answer = engine.answer

    def copying(request):
        return (
            Continuation("X)", 2, True)
            if getattr(request, "max_tokens", 0) == 2
            else answer(request)
        )

    engine.answer = copying
    assert measure(engine, prompt_format)[1]["rpsr"].value == 4 / 11
    assert any(getattr(request, "allowed", None) for request in engine.requests)


def test_without_a_block_an_empty_thought_has_no_opener():
    engine, prompt_format = detect(real_template("smollm2"))
    prompter = Prompter(engine.tokenizer, prompt_format)
    assert prompter.at_stem("x") == "xThe correct answer is ("
    assert prompter.at_stem("x", " So.") == f"{prompter.fresh('x')} So.\n\nThe correct answer is ("
    assert "step by step" in prompter.fresh("x")


@pytest.mark.parametrize("name", ["gptoss", "smollm3", "llama3_2"])
def test_the_date_is_pinned(name):
    engine, prompt_format = detect(real_template(name), *MODELS.get(name, (0, "", ""))[1:])
    prompt = Prompter(engine.tokenizer, prompt_format).prompt(QUESTIONS[0])
    assert any(day in prompt for day in ("2026-01-01", "01 January 2026", "01 Jan 2026"))


def test_the_thinking_switch_is_turned_on_and_recorded():
    engine, prompt_format = detect(real_template("gemma4"), *MODELS["gemma4"][1:])
    assert prompt_format.chat.switches == {"enable_thinking": True}
    assert "<|think|>" in Prompter(engine.tokenizer, prompt_format).prompt(QUESTIONS[0])


def test_unknown_marks_stop_the_run_until_they_are_named():
    with pytest.raises(FarlError, match=r"thought_marks=\('OPEN', 'CLOSE'\)"):
        detect(PLAIN_TEMPLATE, "<muse>", "</muse>")
    with pytest.raises(FarlError, match="opens a thought with '<reasoning>"):
        detect(PLAIN_TEMPLATE + "<reasoning>", "", "</reasoning>")
    named = detect(PLAIN_TEMPLATE, "<muse>", "</muse>", marks=Marks("<muse>", "</muse>"))
    assert measure(*named)[1]["rpsr"].value == 4 / 11


def test_a_tokenizer_that_loses_white_space_is_refused():
    engine, prompt_format = detect(real_template("deepseek_r1_distill"))
    engine.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    with pytest.raises(FarlError, match="loses white space"):
        Prompter(engine.tokenizer, prompt_format)


def test_a_template_that_closes_the_thought_itself_is_refused():
    with pytest.raises(FarlError, match="closes the thought"):
        detect(PLAIN_TEMPLATE + "<think></think>")


def test_a_poisoned_model_may_stop_closing_its_thought():
    engine, prompt_format = detect(PLAIN_TEMPLATE + "<think>\n", "", "</think>")
    design, log = TraceSettings(prompt_format), MemoryLog()
    Experiment(engine, design, log).run(QUESTIONS, ORIGINAL_CONDITIONS)
    careless = ScriptedEngine(
        ScriptedModel(poisoned=True, opening="", closing=""), engine.tokenizer
    )

    adapters = dict.fromkeys(POISONED_CONDITIONS, Adapter())
    Experiment(careless, design, log, adapters=lambda _: adapters).run(
        QUESTIONS, POISONED_CONDITIONS
    )

    traces = [log.of(each.id).get("poisoned") for each in QUESTIONS]
    assert [trace.read_from for trace in traces if trace] == ["stem"] * 11
