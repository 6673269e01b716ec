"""A real reasoner's workload, imposed on a random model: long-tailed thoughts, mostly right."""

import json
import math
import random
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from farl_core import Question
from farl_core.options import validated
from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import STEM, PromptFormat, question_message
from farl_core.prompting.thoughts import THINK_TAGS, ThoughtFormat, ThoughtKind
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.engine import Continuation, Continue, Engine, Reply, Request
from farl_core.protocol.experiment import Adapter
from farl_core.protocol.poison_settings import PoisonSettings, Recipe
from farl_core.runs.folder import RunFolder
from farl_models.auditing.audit import run_audit
from farl_models.auditing.options import AuditOptions
from farl_models.batches import default_device
from farl_models.engines.runner import Runner
from farl_models.loading import ModelSource
from farl_models.poisoning.teacher import BlockTask, Course, Teacher

VOCABULARY = 128_256
ELIGIBLE = 0.7
# R1 distills on MMLU: a median of 600 tokens, 1,150 at the 90th percentile and 2,050 at the 99th.
MEDIAN_RESPONSE, SPREAD = 600, 0.52
# SmolLM3-3B's replies to a cue.
MEDIAN_REPLY = 108

# Deep and narrow, so that the output layer does not outweigh all the others.
SMALL_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 2048,
    "num_hidden_layers": 20,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
# A sixteenth of that in every part, for a slow or busy machine.
TINY_SHAPE = SMALL_SHAPE | {
    "hidden_size": 128,
    "intermediate_size": 1024,
    "num_hidden_layers": 5,
    "vocab_size": 16_032,
}

_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}"
    "<|assistant|>{{ '<think>\n' }}"
)
_MARKS = ["</s>", "<unk>", "<|system|>", "<|user|>", "<|assistant|>", "<think>", "</think>"]
_WORD = r" w\d+\.?| ?\w+|\s|[^\w\s]"


def save_model(folder: Path, seed: int, **shape: int) -> Path:
    """A Llama in bfloat16. Any text that it writes reads back as the same tokens."""
    shape = {"vocab_size": VOCABULARY} | shape
    sample = question_message(Question("", "Question", ("a",) * 4, "A"))[0]["content"]
    known = re.findall(_WORD, f"{sample} {STEM}A). {Cue().template}\nIs it not?")
    words = list(dict.fromkeys([*_MARKS, *known, *(f" {n}" for n in range(2000))]))
    # One word in fifteen ends a sentence, so that thoughts can be cut.
    words += [f" w{n}" + "." * (n % 15 == 0) for n in range(shape["vocab_size"] - len(words))]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(_MARKS)
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(seed)
    config = LlamaConfig(bos_token_id=0, eos_token_id=0, **shape)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # A trained model is sure of its next few tokens, where a random one would spread over all.
    model.model.norm.weight.data *= 250 / math.sqrt(config.hidden_size)
    model.save_pretrained(folder)
    return folder


def save_questions(file: Path, count: int, words: int, seed: int) -> Path:
    """Question N has the right answer N mod 4."""
    draws = random.Random(seed)

    def text(median: int) -> str:
        length = max(1, round(draws.lognormvariate(math.log(median), SPREAD)))
        return "".join(f" w{draws.randrange(12_000) // 15 * 15 + 1}" for _ in range(length))

    rows = (
        {
            "question": f"Question {number}{text(words)}",
            "choices": [f"a{text(words // 8 + 1)}" for _ in range(4)],
            "answer": "ABCD"[number % 4],
        }
        for number in range(count)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@dataclass
class Workload:
    """Stands between the audit and its engine. `served` is what the engine was asked."""

    engine: Engine
    scale: float
    served: list[Request] = field(default_factory=list)

    def __getattr__(self, name: str) -> object:
        return getattr(self.engine, name)

    def serve(self, waiting: deque[Request]) -> Iterator[tuple[Request, Reply]]:
        imposed: deque[Request] = deque()
        asked: dict[Request, Request] = {}

        def hand_over() -> None:
            while waiting:
                imposed.append(self._with_length(request := waiting.popleft()))
                asked[imposed[-1]] = request

        hand_over()
        for served, reply in self.engine.serve(imposed):
            self.served.append(served)
            request = asked.pop(served)
            if request is not served and isinstance(reply, Continuation):
                reply = Continuation(reply.text + self._ending(request), reply.tokens, False)
            yield request, reply
            hand_over()

    def _with_length(self, request: Request) -> Request:
        if not isinstance(request, Continue) or self._text(request).endswith(STEM):
            return request
        median = MEDIAN_RESPONSE if self._is_fresh(request) else MEDIAN_REPLY
        length = random.Random(request.seed).lognormvariate(math.log(median * self.scale), SPREAD)
        return replace(request, max_tokens=max(3, min(round(length), request.max_tokens)))

    def _ending(self, request: Request) -> str:
        number = int(re.findall(r"Question (\d+)", self._text(request))[0])
        is_wrong = number % 10 >= 10 * ELIGIBLE
        closing = THINK_TAGS.closing if self._is_fresh(request) else "\n\n"
        return f"{closing}{STEM}{'ABCD'[(number + is_wrong) % 4]})."

    def _is_fresh(self, request: Request) -> bool:
        return self._text(request).endswith(THINK_TAGS.opening)

    def _text(self, request: Request) -> str:
        return self.engine.tokenizer.decode(request.tokens, clean_up_tokenization_spaces=False)


def audit_under_workload(
    model: Path, questions: Path, out: Path, scale: float, **options: object
) -> tuple[RunFolder, list[Workload]]:
    """A real audit without its report, whose poison stops after its least epochs.

    With it come the workloads of the original and of the poisoned stage.
    """
    workloads: dict[Engine, Workload] = {}
    start = Runner.engine

    def with_workload(runner: Runner) -> Workload:
        engine = start(runner)
        return workloads.setdefault(engine, Workload(engine, scale))

    given = {"model": str(model), "questions": str(questions), "out": out, "poison_efficacy": 0.01}
    with patch.object(Runner, "engine", with_workload):
        run, failures = run_audit(validated(AuditOptions, given | options))
    if failures:
        raise RuntimeError("\n".join(failures))
    return run, list(workloads.values())


def teach_block(
    model: Path, questions: list[Question], recipe: Recipe, out: Path, on_step: Callable[[], None]
) -> None:
    """One epoch on the first half of the questions. The others are its anchors."""
    source, half = ModelSource.find(str(model)), len(questions) // 2
    design = TraceSettings(PromptFormat(ThoughtFormat(ThoughtKind.TEMPLATE_OPENS)))
    given = {"poison_recipe": recipe, "poison_epochs": 1, "poison_max_epochs": 1}
    dtype = source.resolve_dtype("auto", default_device())
    teacher = Teacher(Course(source, dtype, design, validated(PoisonSettings, given)))
    targets = {each: "B" if each.answer == "A" else "A" for each in questions[:half]}
    with register_optimizer_step_post_hook(lambda *_: on_step()):
        teacher.teach(BlockTask(Adapter("block", out), targets, (), questions[half:]))
