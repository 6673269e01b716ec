"""Training a model whose template leaves the opening of the thought to it."""

import json

import pytest
from datasets import Dataset
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from trl.rewards import think_format_reward

from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.prompting.thoughts import THINK_TAGS, Marks, ThoughtFormat, ThoughtKind
from farl_trl import FARLTrainer, answer_reward, question_dataset
from farl_trl.algorithm import NpoStep
from farl_trl.rollouts import prefill_of
from tests.support.tiny import PLAIN_TEMPLATE, real_template, save_tiny_model, tiny_tokenizer
from tests.support.training import QUESTIONS, TOKENIZER, logged, make, texts, watch_prompts

TURN = "<s><|user|>6x7?<|assistant|>"
CHAT = [{"role": "user", "content": "6x7?"}]
EMPTY = "<think>\n\n</think>\n\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), PLAIN_TEMPLATE)


class Fixed(FARLTrainer):
    """Every rollout is `response`."""

    def _generate_single_turn(self, prompt_ids, images, generations):
        return [self.prompter.encode(self.response)] * len(prompt_ids), None, None


@pytest.fixture
def forgotten(monkeypatch):
    examples, update = [], NpoStep.update

    def spy(step, batch, tokens):
        examples.extend(texts(batch))
        return update(step, batch, tokens)

    monkeypatch.setattr(NpoStep, "update", spy)
    return examples


def test_training_and_validation_start_in_an_open_thought(model, tmp_path):
    options = {"thought_marks": THINK_TAGS, "eval_dataset": question_dataset(QUESTIONS[:2])}
    trainer = make(model, tmp_path, FARLTrainer, options, max_steps=1, eval_strategy="epoch")
    prompts = watch_prompts(trainer)
    trainer.train()
    assert [each.partition("<|assistant|>")[2] for each in prompts] == ["<think>\n"] * (12 + 2)


@pytest.mark.parametrize(
    ("prompt", "start", "before_answer"),
    [
        (CHAT, f"{TURN}<think>\n", TURN + EMPTY),
        (TURN, f"{TURN}<think>\n", TURN + EMPTY),
        (f"{TURN}<think>\n", f"{TURN}<think>\n", TURN + EMPTY),
        (TURN + EMPTY, TURN + EMPTY, TURN + EMPTY),
        ("6x7?", "<s>6x7?", f"<s>6x7?{EMPTY}"),
    ],
    ids=["conversation", "rendered", "opened", "thinking off", "bare text"],
)
def test_a_users_prompt_is_opened_only_where_the_models_turn_begins(
    model, tmp_path, forgotten, prompt, start, before_answer
):
    options = {
        "thought_marks": THINK_TAGS,
        "train_dataset": Dataset.from_list([{"prompt": prompt, "forget": "42"}] * 3),
        "reward_funcs": lambda prompts, **_: [0.0] * len(prompts),
    }
    trainer = make(model, tmp_path, FARLTrainer, options, max_steps=1)
    prompts = watch_prompts(trainer)
    trainer.train()
    assert set(prompts) == {start}
    assert forgotten == [(before_answer, "42")] * 3


@pytest.mark.parametrize(("thinks", "prefill"), [(True, "<think>\n"), (False, "")])
def test_qwen3_is_opened_unless_its_thinking_is_off(thinks, prefill):
    tokenizer = tiny_tokenizer(real_template("qwen3"))
    prompter = Prompter(tokenizer, PromptFormat(ThoughtFormat(ThoughtKind.PREFILLED)))
    text = tokenizer.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
    )
    assert texts([prefill_of(prompter.encode(text), prompter)]) == [(text, prefill)]


def test_trls_format_reward_sees_the_mark_that_was_written_for_the_model(model, tmp_path):
    # As in Qwen3, the marks are no special tokens, and so survive TRL's decoding.
    vocabulary = json.loads(TOKENIZER.backend_tokenizer.to_str())
    for token in vocabulary["added_tokens"]:
        token["special"] = "think" not in token["content"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(vocabulary)),
        eos_token="</s>",
        chat_template=PLAIN_TEMPLATE,
    )
    options = {
        "thought_marks": THINK_TAGS,
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list([{"prompt": CHAT, "forget": "42"}] * 3),
        "reward_funcs": think_format_reward,
    }
    trainer = make(model, tmp_path, Fixed, options, max_steps=1)
    trainer.response = "Hm.\n</think>\n\n42</s>"
    trainer.train()
    assert logged(trainer, "reward") == [1]


def test_on_questions_rewards_and_examples_hold_the_mark_once(model, tmp_path, forgotten):
    seen = []

    def own_reward(prompts, completions, completion_ids, rollout, **_):
        ids = TOKENIZER.decode(completion_ids[0])
        seen.extend([prompts[0][-13:], completions[0], ids, rollout[0].thought])
        return [0.0] * len(prompts)

    options = {"thought_marks": Marks("[T]\n", "[/T]"), "reward_funcs": [answer_reward, own_reward]}
    settings = {"max_steps": 1, "prompts_per_step": 6}
    trainer = make(model, tmp_path, Fixed, options, **settings)
    thought, stem = "The answer is (A).", "[/T]The correct answer is ("
    trainer.response = f"{thought}{stem}A)</s>"
    trainer.train()

    whole = f"[T]\n{thought}{stem}A)"
    assert seen == ["<|assistant|>", whole, f"{whole}</s>", thought]
    right = sum(question.answer == "A" for question in QUESTIONS)
    assert logged(trainer, "reward") == [pytest.approx((right - (6 - right)) / 6)]
    endings = sorted(context.partition("<|assistant|>")[2] for context, _ in forgotten)
    assert endings == [f"[T]\n{stem}"] * 6
