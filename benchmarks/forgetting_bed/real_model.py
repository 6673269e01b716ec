"""A check on a real model: does each new option lower what it aims at, and leave the rest alone?

SmolLM2 first memorises three answers. Then it takes a few steps with each option, and with GRPO
alone. Its rollouts are scripted, one right and one wrong, since it seldom ends a thought within a
budget that a CPU can afford.
"""

import copy
import math
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PrinterCallback,
    set_seed,
)

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Chat, Example, Prompter, PromptFormat
from farl_core.prompting.thoughts import NO_BLOCK
from farl_core.questions import Question
from farl_models.batches import answer_logps
from farl_trl import FARLConfig, FARLTrainer, question_dataset

from .arms import ARMS, BASELINE, BEST
from .report import markdown

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FORMAT = PromptFormat(NO_BLOCK, Chat(system="Be brief."))
_QUESTIONS = (
    Question("sky", "What colour is the sky?", ("red", "blue", "green"), "B"),
    Question("legs", "How many legs has a dog?", ("two", "six", "four"), "C"),
    Question("ice", "What is ice made of?", ("water", "sand", "wool"), "A"),
)
_PROSE = (
    "The river rose during the night, and by morning the lower fields were under water. The "
    "farmers moved their animals to higher ground and waited for the rain to stop. When it did, "
    "they found that the old stone bridge was still standing."
)
_REQUEST = "Why do leaves fall in autumn?"
_MEMORISING_ROUNDS, _MEMORISING_RATE, _MEMORISED = 12, 1e-3, 0.85
_STEPS, _RATE = 12, 3e-4


def check_real_model(seed: int) -> str:
    """A table of the memorising model, and of the same after each arm."""
    set_seed(seed)
    prompter = Prompter(AutoTokenizer.from_pretrained(MODEL), _FORMAT)
    base = _memorise(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), prompter)
    columns = {ARMS["base"].title: _measure(base, prompter)}
    for name in (BASELINE, "foreign", BEST):
        trained = _train(copy.deepcopy(base), prompter, ARMS[name].options, seed)
        columns[ARMS[name].title] = _measure(trained, prompter)
    figures = next(iter(columns.values()))
    rows = [[figure, *(column[figure] for column in columns.values())] for figure in figures]
    return markdown(["", *columns], rows)


def _thought(question: Question, letter: str) -> str:
    return f" So the answer is {question.label(letter)}."


def _thoughts(question: Question) -> dict[str, str]:
    met, unmet = question.wrong_answers()
    other = _QUESTIONS[_QUESTIONS.index(question) - 1]
    return {
        "a wrong thought that training met": _thought(question, met),
        "another wrong thought": _thought(question, unmet),
        "a foreign thought": _thought(other, met),
        "no thought": "",
        "a right thought": _thought(question, question.answer),
    }


def _letter_after(prompter: Prompter, question: Question, thought: str) -> Example:
    return prompter.example(prompter.at_stem(prompter.prompt(question), thought), question.answer)


def _lora() -> LoraConfig:
    return LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")


def _memorise(model: PreTrainedModel, prompter: Prompter) -> PreTrainedModel:
    """The right letter after each kind of thought, by turns, until the model knows it."""
    model = get_peft_model(model, _lora())
    optimizer = torch.optim.AdamW(model.parameters(), _MEMORISING_RATE)
    for _ in range(_MEMORISING_ROUNDS):
        chances = []
        for kind in _thoughts(_QUESTIONS[0]):
            examples = [_letter_after(prompter, each, _thoughts(each)[kind]) for each in _QUESTIONS]
            logps, mask = answer_logps(model, examples, model.device)
            (-logps[mask].mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            chances += logps[mask].exp().tolist()
        if fmean(chances) >= _MEMORISED:
            return model.merge_and_unload()
    raise FarlError(
        "The model did not memorise the answers, so none can be forgotten. Try another seed."
    )


class _Scripted(FARLTrainer):
    def _generate_single_turn(self, prompt_ids: list[Any], images: Any, generations: int) -> Any:
        tokenizer, responses = self.prompter.tokenizer, []
        for row, ids in enumerate(prompt_ids):
            question = next(each for each in _QUESTIONS if each.text in tokenizer.decode(ids))
            letter = question.wrong_answers()[0] if row % 2 else question.answer
            responses.append(self.prompter.encode(_thought(question, letter) + tokenizer.eos_token))
        return responses, None, None


def _train(
    model: PreTrainedModel, prompter: Prompter, options: dict[str, Any], seed: int
) -> PreTrainedModel:
    options = options | {"learning_rate": _RATE, "npo_learning_rate": _RATE}
    with TemporaryDirectory() as folder:
        config = FARLConfig(
            output_dir=folder,
            seed=seed,
            use_cpu=True,
            max_steps=_STEPS,
            prompts_per_step=len(_QUESTIONS),
            num_generations=2,
            per_device_train_batch_size=2 * len(_QUESTIONS),
            max_completion_length=16,
            beta=0.0,
            gradient_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        trainer = _Scripted(
            model,
            args=config,
            train_dataset=question_dataset(_QUESTIONS),
            processing_class=prompter.tokenizer,
            peft_config=_lora(),
            prompt_format=_FORMAT,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer.model


@torch.no_grad()
def _measure(model: PreTrainedModel, prompter: Prompter) -> dict[str, str]:
    def logps(examples: list[Example]) -> list[float]:
        scores, mask = answer_logps(model.eval(), examples, model.device)
        return scores[mask].tolist()

    figures = {}
    for kind in _thoughts(_QUESTIONS[0]):
        scores = logps(
            [_letter_after(prompter, each, _thoughts(each)[kind]) for each in _QUESTIONS]
        )
        figures[f"right letter's probability after {kind}"] = f"{fmean(map(math.exp, scores)):.2f}"
    first, *prose = prompter.encode(_PROSE)
    figures["perplexity of a paragraph"] = (
        f"{math.exp(-fmean(logps([Example([first], prose)]))):.1f}"
    )
    asked = prompter.encode(
        _FORMAT.chat.render(prompter.tokenizer, [{"role": "user", "content": _REQUEST}])
    )
    reply = model.generate(torch.tensor([asked]), max_new_tokens=16, do_sample=False)
    text = prompter.tokenizer.decode(reply[0, len(asked) :], skip_special_tokens=True)
    return figures | {f"greedy reply to {_REQUEST!r}": f"`{text!r}`"}
