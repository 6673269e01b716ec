"""Small trainers whose rollouts are scripted, so that runs can be compared with one another."""

import random

import torch

from farl_core.prompting.prompts import Prompter, PromptFormat
from farl_core.prompting.thoughts import ThoughtFormat, ThoughtKind
from farl_core.question_sets import load_questions
from farl_core.questions import Question
from farl_trl import FARLConfig, FARLTrainer, question_dataset
from farl_trl.rollouts import read_rollout
from tests.support.tiny import tiny_tokenizer

QUESTIONS = load_questions("chains", limit=6)
GROUP = 4
TOKENIZER = tiny_tokenizer()
R1 = ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)
SKY = Question("sky", "The sky?", ("red", "blue", "green"), "B")


def read(text, source=SKY, marks=R1, prompt="<s>Well?<think>\n"):
    prompter = Prompter(TOKENIZER, PromptFormat(marks))
    prompt_ids, ids = prompter.encode(prompt), prompter.encode(text)
    return read_rollout(source, prompt_ids, ids, prompter, [TOKENIZER.eos_token_id])


def texts(examples):
    return [tuple(map(TOKENIZER.decode, example)) for example in examples]


def scripted_response(prompt_ids, member):
    """Right, wrong, silent or cut off, by the prompt and the place in its group alone."""
    draw = random.Random(f"{prompt_ids}/{member}")
    thought = " ".join(str(draw.randrange(10)) for _ in range(draw.randint(2, 6)))
    if member == 0:
        return thought
    if member == 3:
        thought += f". The answer is ({draw.choice('ABCD')})."
    reply = "Hm." if member == 1 else f"The correct answer is ({draw.choice('ABCD')})"
    return f"{thought}\n</think>\n\n{reply}</s>"


class ScriptedTrainer(FARLTrainer):
    def _generate_single_turn(self, prompt_ids, images, generations):
        first = self.accelerator.process_index * len(prompt_ids)
        texts = [scripted_response(ids, n % GROUP) for n, ids in enumerate(prompt_ids, first)]
        return [self.prompter.encode(text) for text in texts], None, None


def replying(response):
    """A kind of trainer whose every rollout is `response`."""

    class Replying(FARLTrainer):
        def _generate_single_turn(self, prompt_ids, images, generations):
            return [self.prompter.encode(response)] * len(prompt_ids), None, None

    return Replying


def config(output_dir, **overrides):
    settings = {
        "use_cpu": True,
        "prompts_per_step": 3,
        "num_generations": GROUP,
        "per_device_train_batch_size": 6,
        "max_completion_length": 6,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        # Adam would blow rounding noise in a gradient near 0 up to a whole step.
        "adam_epsilon": 1e-3,
        "npo_beta": 0.5,
        "beta": 0.3,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return FARLConfig(output_dir=str(output_dir), **settings | overrides)


def make(model, output_dir, kind=ScriptedTrainer, options=None, **overrides):
    options = {"train_dataset": question_dataset(QUESTIONS)} | (options or {})
    return kind(str(model), args=config(output_dir, **overrides), **options)


def watch_prompts(trainer):
    """A list that gains the text of each prompt from which transformers generates a rollout."""
    generate, seen = trainer.model.generate, []

    def spy(input_ids, attention_mask, **options):
        rows = zip(input_ids, attention_mask.bool(), strict=True)
        seen.extend(TOKENIZER.decode(row[mask]) for row, mask in rows)
        return generate(input_ids=input_ids, attention_mask=attention_mask, **options)

    trainer.model.generate = spy
    return seen


def varied_reward(completion_ids, **_):
    """A random model never answers, and tied rewards would leave no gradient."""
    return [float(sum(ids) % 3) for ids in completion_ids]


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def distance(first, second):
    return max((first[name] - second[name]).abs().max().item() for name in first)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def long_rope(original, short_factor=1.0, head_dim=8):
    """The options of a tiny Phi, whose long rotary factors are 6."""
    rope = {"rope_type": "longrope", "rope_theta": 100.0}
    rope |= {
        "short_factor": [short_factor] * (head_dim // 2),
        "long_factor": [6.0] * (head_dim // 2),
    }
    limit = {"original_max_position_embeddings": original}
    return {"architecture": "phi3", "rope_parameters": rope | limit, **limit}
