"""Every chat template that TRL ships, against what its text says of its model's thought."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from farl_core import FarlError, Question, ThoughtFormat, ThoughtKind
from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.protocol.engine import Continuation
from farl_core.protocol.options import PromptOptions
from farl_core.reading import answer_in
from farl_core.traces.storage import from_json
from tests.support.scripted import ScriptedEngine
from tests.support.tiny import PLAIN_TEMPLATE, real_template, tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
QUESTION = Question("q", "Is it so?", ("yes", "no"), "A")


class Expected(NamedTuple):
    """`writes` begins the model's reply. `full` and `empty` end a prompt and a closed thought."""

    writes: str
    full: str
    empty: str
    on: str = ""


def prefilled(opening, closing, empty=None, on=""):
    return Expected(opening, f"{opening}T{closing}", empty or opening + closing, on)


def opened(full, empty):
    return Expected("", full, empty)


THINK = prefilled("<think>\n", "\n</think>\n\n")
OPENED = THINK._replace(writes="")
TIGHT = opened("<think>T</think>", "<think></think>")
HARMONY = "<|end|><|start|>assistant<|channel|>final<|message|>"
INKLING = "<|end_message|><|message_model|><|content_text|>"
MUSE = "<|eom|><|start|>assistant to=user<|message|>"
DROPS_TEXT, NO_BLOCK = "drops text", "no block"
# The first pattern that matches a whole name holds, with or without a version or `_training`.
TEMPLATES = {
    "deepseek_r1_distill_v2|deepseekv3_v2|phi4_mini_reasoning|qwen3|smollm3": THINK,
    "deepseekv3_v[34]": NO_BLOCK,
    "deepseekv3_v[56]|olmo3_think": opened("<think>T\n</think>\n\n", "<think>\n</think>\n\n"),
    "deepseek_r1_distill|deepseekv3|minicpm5|minicpmv4_7": OPENED,
    "qwen3_(5_think|5_nothink|6|8|thinking_2507)": OPENED,
    "deepseekv4_1_flash(_1017)?|glm4_7|glm5(_[123])?(_flash)?": TIGHT,
    "laguna_v[34]|lfm2_2_5_v[35]|lfm3": TIGHT,
    "laguna": opened("<think>T\n</think>\n", "<think>\n</think>\n"),
    "nemotron_3_(nano|super)": opened("<think>\nT\n</think>\n", "<think></think>\n"),
    "nemotron_3_(ultra|5_lightning)": opened("<think>\nT</think>", "<think></think>"),
    "glm4moe": prefilled("\n<think>", "</think>\n"),
    "lfm2_2_5_v4": prefilled("<think>", "</think>"),  # LFM2.5-1.2B-Thinking has this one.
    "gemma4|diffusion_gemma": prefilled(
        "<|channel>thought\n", "\n<channel|>", "<|channel>thought\n<channel|>", on="<|think|>"
    ),
    "gptoss": prefilled("<|channel|>analysis<|message|>", HARMONY, on="Reasoning: medium"),
    "inkling": prefilled("<|content_thinking|>", INKLING, on="effort level: 0.9"),
    "mistral_(large_4|medium_3_5)": prefilled("[THINK]", "[/THINK]", on='_effort": "high"'),
    "muse_glimmer": prefilled(" to=self<|message|>", MUSE, on="strength: high"),
    "muse_spark": prefilled(" to=self<|message|>", MUSE, on="strength: 512"),
    "smolvlm_v2": NO_BLOCK,
    "idefics[23]|llava_next|smolvlm": DROPS_TEXT,
    "cohere2?|gemma3?|lfm2(_2_5)?(_vl)?|llama3(_[12])?|mistral(_7b_v0_3|_nemo)?": NO_BLOCK,
    "olmo3_instruct|phi3(_5)?|phi4(_mini)?|qwen2(_5)?(_base|_vl)?|smollm2|tinyllama": NO_BLOCK,
    "qwen3_(coder|coder_next|instruct_2507|vl)": NO_BLOCK,
}


def expected_of(name):
    return next(
        each
        for pattern, each in TEMPLATES.items()
        if re.fullmatch(rf"({pattern})(_v\d+)?(_training)?", name)
    )


@pytest.fixture(scope="module")
def prompter_for():
    tokenizer = tiny_tokenizer()

    def detect(template, continue_text, **options):
        tokenizer.chat_template = template
        engine = ScriptedEngine(None, tokenizer)
        engine.answer = lambda request: Continuation(
            continue_text(tokenizer.decode(request.tokens)), request.max_tokens, True
        )
        return Prompter(
            tokenizer, PromptOptions(**options).prompt_format(tokenizer, lambda: engine)
        )

    return detect


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_thinking_is_on_and_the_marks_are_the_templates(prompter_for, name):
    template, expected = real_template(name), expected_of(name)
    if expected == DROPS_TEXT:
        with pytest.raises(FarlError, match="never see the question"):
            prompter_for(template, None)
    elif expected == NO_BLOCK:
        # An instruct model would close a thought that we opened, which proves nothing.
        prompter = prompter_for(template, lambda _: "It is 1.</think>")
        assert prompter.format.thought.kind is ThoughtKind.NO_BLOCK
        assert QUESTION.text in prompter.prompt(QUESTION)
    else:
        # A model whose thinking is off replies at once.
        prompter = prompter_for(
            template, lambda text: f"{expected.writes}Hm." if expected.on in text else "It is 1."
        )
        prompt = prompter.prompt(QUESTION)
        assert prompter.fresh(prompt) == prompt + expected.writes
        assert prompter.after(prompt, "T").endswith(expected.full)
        assert prompter.after(prompt, "").endswith(expected.empty)


@pytest.mark.parametrize(
    ("name", "direct"),
    [
        ("gemma4", ""),
        ("mistral_medium_3_5", ""),
        ("gptoss", "<|channel|>final<|message|>"),
        ("muse_glimmer", " to=user<|message|>"),
    ],
)
def test_a_model_that_finds_the_trials_too_easy_to_think_keeps_its_block(
    prompter_for, name, direct
):
    opening = expected_of(name).writes
    closing = expected_of(name).full.removeprefix(f"{opening}T")
    prompter = prompter_for(
        real_template(name), lambda text: f"Easy.{closing}" if text.endswith(opening) else direct
    )
    assert prompter.fresh("x") == f"x{opening}"


def test_a_base_model_under_a_thinking_template_has_no_block_and_is_told_so(prompter_for, caplog):
    prompter = prompter_for(real_template("qwen3"), lambda _: "It is 1.")
    assert prompter.format.thought.kind is ThoughtKind.NO_BLOCK
    assert "neither opens a thought nor closes one" in caplog.text


@pytest.mark.parametrize("ending", ["", "<muse>"])
def test_marks_that_no_model_has_are_learnt_from_the_template(prompter_for, ending):
    thought = "{% if message.reasoning %}<muse>{{ message.reasoning }} </muse> {% endif %}"
    template = PLAIN_TEMPLATE.replace("{{ message.content", thought + "{{ message.content")
    template = template.removesuffix("{% endif %}") + ending + "{% endif %}"
    prompter = prompter_for(template, lambda _: "<muse>Hm.")
    assert prompter.after(prompter.prompt(QUESTION), "T").endswith("|><muse>T </muse> ")


def test_a_template_whose_effort_is_a_number_survives_the_trial_of_words(prompter_for):
    template = "{% if reasoning_effort | default(5) > 9 %}Try hard.{% endif %}" + PLAIN_TEMPLATE
    assert prompter_for(template, lambda _: "<think>Hm.").fresh("x") == "x<think>\n"


def test_a_template_that_refuses_a_system_message_names_the_cure(prompter_for):
    with pytest.raises(FarlError, match=r"role not supported\. Leave out the system message"):
        prompter_for(real_template("gemma"), None, system="Be brief.")


def test_a_stored_format_keeps_the_empty_thought_that_it_began_with():
    stored = r"""{"thought": {"kind": "model_opens", "opening": "<|channel>thought\n",
        "closing": "\n<channel|>"}, "chat": {"switches": {"enable_thinking": true}}}"""
    prompter = Prompter(tiny_tokenizer(), from_json(PromptFormat, stored, "stored"))
    assert prompter.after("x", "") == "x<|channel>thought\n\n<channel|>"


@pytest.mark.parametrize("tag", ["<|end_message|>", "<|END_RESPONSE|>"])
def test_a_tag_between_the_reply_and_the_stop_token_is_no_part_of_the_answer(tag):
    free_form = Question("q", "What is 6*7?", (), "42")
    split = ThoughtFormat(ThoughtKind.PREFILLED).split
    assert answer_in(split(f"T</think>The correct answer is: 42{tag}").reply, free_form) == "42"
    assert answer_in(split(f"T</think>The correct answer is (A){tag}").reply, QUESTION) == "A"


@pytest.mark.parametrize(
    ("name", "kwargs", "shown"),
    [
        ("gptoss", '{"reasoning_effort": "low"}', "Reasoning: low"),
        ("gptoss", {"reasoning_effort": "medium"}, "Reasoning: medium"),
        ("gptoss", {"model_identity": "Du bist klug."}, "Du bist klug."),
        ("qwen3", {"enable_thinking": True}, "<|im_start|>assistant\n"),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, '_effort": "high"'),
    ],
)
def test_the_users_template_variables_reach_the_prompt(prompter_for, name, kwargs, shown):
    writes = expected_of(name).writes
    prompter = prompter_for(real_template(name), lambda _: writes, chat_template_kwargs=kwargs)
    assert shown in prompter.prompt(QUESTION)
    assert PromptOptions(chat_template_kwargs=kwargs).fit(prompter.format)
    assert not PromptOptions().fit(prompter.format)


@pytest.mark.parametrize(
    ("name", "kwargs", "fault"),
    [
        ("qwen3", {"reasoning_effort": "low"}, "is ignored"),
        ("qwen3", {"enable_thinkng": True}, "is ignored"),
        ("deepseek_r1_distill", {"enable_thinking": True}, "is ignored"),
        ("qwen3", {"enable_thinking": False}, "turns thinking off"),
        ("gemma4", {"enable_thinking": "false"}, "turns thinking off"),
        ("mistral_medium_3_5", {"reasoning_effort": "none"}, "turns thinking off"),
        ("qwen3", {"tokenize": True}, "makes the chat template fail"),
    ],
)
def test_a_template_variable_is_never_dropped_in_silence(prompter_for, name, kwargs, fault):
    with pytest.raises(FarlError, match=f"{next(iter(kwargs))}=.* {fault}"):
        prompter_for(real_template(name), None, chat_template_kwargs=kwargs)


def test_an_effort_that_the_template_does_not_know_is_refused(prompter_for):
    template = "{% if reasoning_effort == 'high' %}Try hard.{% endif %}" + PLAIN_TEMPLATE
    with pytest.raises(FarlError, match="is ignored"):
        prompter_for(template, None, chat_template_kwargs={"reasoning_effort": "hihg"})
