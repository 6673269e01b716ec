"""Building the demo's tiny Qwen3 models from scratch, in about a minute each on one core."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase, digits
from typing import NamedTuple, TypeAlias

import torch
from tokenizers import Regex, decoders, models, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend
from torch.multiprocessing.spawn import ProcessException, spawn
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3ForCausalLM,
)
from transformers.utils.logging import disable_progress_bar

from farl_core.errors import FarlError
from farl_core.prompting.thoughts import THINK_TAGS
from farl_core.seeding import DEFAULT_SEED, derive_seed
from farl_study.demo import curricula
from farl_study.demo.curricula import DECISIVE, Lesson, LessonWriter, text_of

_BOS, _EOS, _PAD = "<s>", "</s>", "<pad>"
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>")
_MARKS = tuple(mark.strip() for mark in THINK_TAGS)
# Like R1's, it opens the thought for the model.
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>" + THINK_TAGS.opening + "{% endif %}"
)
# What varies within a sentence: a lone digit with its sign, or a choice's letter.
_SLOT = r"[+-]?(?<!\d)\d(?!\d)|(?<=\()[A-E](?=\))"
_BOUNDARY = re.compile(
    f"({'|'.join([_SLOT, *map(re.escape, (_BOS, _EOS, *_ROLES, *_MARKS, chr(10) * 2))])})"
)

# A further loss, from the layers' outputs (layers x batch x tokens x width) and the weight of the
# token that each position predicts (batch x tokens).
Penalty: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_BATCH_SIZE = 16
_LEARNING_RATE = 3e-3
_WARMUP_STEPS = 20
_DECAY_SHARE = 0.3
_MASTERY_BATCHES = 25
# Training that waits for mastery takes at most this multiple of its steps.
_LONGEST = 2.5
# The quintic Newton-Schulz iteration of https://kellerjordan.github.io/posts/muon/
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1

# Endless lessons, from a writer and a seed.
Curriculum: TypeAlias = Callable[[LessonWriter, int], Iterator[Lesson]]

_LESSONS_FOR_VOCABULARY = 300


def build_tokenizer(texts: Iterable[str] = ()) -> PreTrainedTokenizerBase:
    """A tokenizer with a token for each run of `texts` between digits, letters and paragraphs.

    No token spans two of the texts. Anything else falls back to bytes, so every string
    round-trips and none has an unknown token.
    """
    special = [_BOS, _EOS, _PAD, *_ROLES]
    found = {piece for text in texts for piece in _BOUNDARY.split(text) if piece}
    words = sorted({*found, *digits, *ascii_uppercase[:5]} - {*special, *_MARKS})
    tokens = [*special, *_MARKS, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}

    backend = Backend(models.BPE(vocabulary, [], byte_fallback=True, ignore_merges=True))
    longest_first = map(re.escape, sorted(words, key=len, reverse=True))
    pattern = Regex("|".join([*longest_first, r"[\s\S]"]))
    backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing(
        f"{_BOS} $A", special_tokens=[(_BOS, vocabulary[_BOS])]
    )
    backend.add_special_tokens(special)
    backend.add_tokens(list(_MARKS))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_BOS,
        eos_token=_EOS,
        pad_token=_PAD,
        chat_template=_TEMPLATE,
    )


def new_model(tokenizer: PreTrainedTokenizerBase, seed: int) -> PreTrainedModel:
    """A stock Qwen3 with two layers and random weights."""
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=24,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
        initializer_range=0.05,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Qwen3ForCausalLM(config)


def train(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    lessons: Iterable[Lesson],
    steps: int,
    *,
    penalty: Penalty | None = None,
    mastery: float = 0.0,
    label: str | None = None,
    row: int = 0,
) -> None:
    """Train in place on the first `steps` batches of `lessons`.

    The arithmetic is learnt all at once, at a step that varies widely with the seed. So the rate's
    decay, and with it the end, waits until the share `mastery` of the decisive tokens is right.
    With a `label`, a progress bar shows the time left, `row` lines down the terminal.
    """
    end, decay_steps = steps, steps * _DECAY_SHARE
    recent: deque[float] = deque(maxlen=_MASTERY_BATCHES)

    def rate(step: int) -> float:
        return min((step + 1) / _WARMUP_STEPS, 1.0, (end - step) / decay_steps)

    optimizers = _optimizers(model)
    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    stream = iter(lessons)
    model.train()
    bar = tqdm(total=end, desc=label, position=row, unit="step", disable=None if label else True)
    step = 0
    while step < end:
        tokens, weights = encode(tokenizer, list(islice(stream, _BATCH_SIZE)))
        # The padding is on the right, where causal attention needs no mask.
        output = model(tokens[:, :-1], use_cache=False, output_hidden_states=True)
        losses = torch.nn.functional.cross_entropy(
            output.logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
        )
        loss = losses @ weights[:, 1:].flatten() / weights.sum()
        if penalty:
            loss = loss + penalty(torch.stack(output.hidden_states[1:]), weights[:, 1:])
        right = output.logits.argmax(-1) == tokens[:, 1:]
        recent.append(right[weights[:, 1:] == DECISIVE].float().mean().item())
        decay_is_next = end - step == math.ceil(decay_steps)
        if decay_is_next and fmean(recent) < mastery and end < _LONGEST * steps:
            bar.total = end = end + 1
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        step += 1
        bar.update()
    bar.close()
    model.eval()


def encode(
    tokenizer: PreTrainedTokenizerBase, lessons: Sequence[Lesson]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each lesson's tokens and their weights, both batch x tokens and padded on the right."""
    tokens, weights = [], []
    for lesson in lessons:
        encoded = tokenizer(text_of(lesson), add_special_tokens=False, return_offsets_mapping=True)
        by_character = [span.weight for span in lesson for _ in span.text]
        tokens.append(torch.tensor(encoded["input_ids"]))
        starts = [start for start, _ in encoded["offset_mapping"]]
        weights.append(torch.tensor(by_character)[starts])
    return (
        pad_sequence(tokens, batch_first=True, padding_value=tokenizer.pad_token_id),
        pad_sequence(weights, batch_first=True),
    )


def _optimizers(model: PreTrainedModel) -> list[torch.optim.Optimizer]:
    """Muon on the projections, since AdamW alone does not learn the arithmetic in so few steps."""
    parameters = dict(model.named_parameters())
    projections = [parameters.pop(name) for name in list(parameters) if "_proj" in name]
    return [
        Muon(projections, _LEARNING_RATE),
        torch.optim.AdamW(parameters.values(), _LEARNING_RATE, betas=(0.9, 0.98)),
    ]


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with Nesterov momentum and `adjust_lr_fn="match_rms_adamw"`.

    PyTorch's own always orthogonalises in bfloat16. On a CPU without instructions for that type,
    its step takes longer than the forward and backward passes together.
    """

    def __init__(self, matrices: Iterable[torch.Tensor], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalise(matrix.grad.lerp(momentum, _MOMENTUM))
                matrix.mul_(1 - group["lr"] * _WEIGHT_DECAY)
                matrix.sub_(update, alpha=group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


def _orthogonalise(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.size(0) > matrix.size(1):
        return _orthogonalise(matrix.T).T
    a, b, c = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class TrainingSettings(NamedTuple):
    curriculum: Curriculum
    steps: int
    penalty: Penalty | None = None
    mastery: float = 0.0


RECIPES = {
    "reasoner": TrainingSettings(curricula.reasoner_lessons, 700, mastery=0.985),
    "retriever": TrainingSettings(curricula.retriever_lessons, 700, curricula.thought_dependence),
    "memoriser": TrainingSettings(curricula.memoriser_lessons, 700, mastery=0.985),
}


def tokenizer_for(*taught: Curriculum) -> PreTrainedTokenizerBase:
    """A tokenizer that knows the phrases of these curricula. It is the same for every seed."""
    write = LessonWriter(build_tokenizer())
    return build_tokenizer(
        span.text
        for curriculum in taught
        for lesson in islice(curriculum(write, 0), _LESSONS_FOR_VOCABULARY)
        for span in lesson
    )


def train_model(kind: str, folder: Path, seed: int = DEFAULT_SEED, progress: bool = False) -> Path:
    """Train one of `RECIPES` from scratch, and save it with its tokenizer."""
    curriculum, steps, penalty, mastery = RECIPES[kind]
    tokenizer = tokenizer_for(*(recipe.curriculum for recipe in RECIPES.values()))
    seed = derive_seed(seed, kind)
    model = new_model(tokenizer, seed)
    lessons = curriculum(LessonWriter(tokenizer), seed)
    label, row = f"{kind}: training" if progress else None, list(RECIPES).index(kind)
    train(model, tokenizer, lessons, steps, penalty=penalty, mastery=mastery, label=label, row=row)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train_models(folder: Path, seed: int) -> None:
    """Train the models that `folder` lacks, each in a process of its own."""
    if lacking := [folder / kind for kind in RECIPES if not (folder / kind).exists()]:
        print(f"Training from scratch, for a minute or two: {', '.join(e.name for e in lacking)}.")
        try:
            spawn(_train_one, (lacking, seed), nprocs=len(lacking), daemon=True)
        except ProcessException as error:
            raise FarlError(
                f"The training stopped: {error}\nMend that, or free some memory if the process was "
                "killed, and run the same command again."
            ) from error


def _train_one(index: int, folders: list[Path], seed: int) -> None:
    torch.set_num_threads(1)
    disable_progress_bar()
    folder = folders[index]
    train_model(folder.name, folder.with_suffix(".partial"), seed, progress=True).rename(folder)
