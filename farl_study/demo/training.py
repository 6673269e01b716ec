"""Training a tiny Qwen3 from scratch, in about a minute on one core."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import TypeAlias

import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Qwen3Config, Qwen3ForCausalLM

from farl_study.demo.lessons import DECISIVE, Lesson, text_of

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
