"""An audit as the analyses see it: its questions, and its model under each one's adapter."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TypeVar

import torch
from tqdm.auto import tqdm
from transformers import DynamicCache, PreTrainedModel

from farl_core.errors import FarlError, option
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import UNDER_POISON
from farl_core.questions import Question
from farl_core.rates.intervals import Estimate, effective_size
from farl_core.rates.scores import takes_part
from farl_core.runs.folder import Case, ModelInfo, RunFolder
from farl_core.traces import Condition
from farl_core.traces.log import AppendLog
from farl_models.batches import CACHE, default_device, shared_length
from farl_models.loading import ModelSource, sharing_weights, with_adapter
from farl_study.results.groups import summarize_set
from farl_study.results.mechanism import AnalysisFolder, Unmeasurable, analysed_part

ARCHITECTURES = ("llama", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3")
# Bounds the mask and the logits of one pass, however many steps a thought has.
_TEXTS_PER_PASS = 64
K = TypeVar("K")
T = TypeVar("T")


class CachedModel:
    """A model, with the keys and values of the one text that it last read."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def read(self, tokens: Sequence[int]) -> torch.Tensor:
        """Start a new cache with this text, and return its last token's final hidden state."""
        # Without a config, the cache keeps the tokens that have left a sliding window.
        self._cache, self._tokens = DynamicCache(), tokens
        return self._pass(torch.tensor(tokens, device=self.model.device))[-1]

    @torch.no_grad()
    def logprobs(self, states: torch.Tensor, candidates: list[int]) -> torch.Tensor:
        """From final hidden states, the log-probability of each candidate as the next token."""
        logits = self.model.get_output_embeddings()(states)
        return _require_finite(logits.float().log_softmax(-1)[..., candidates]).cpu()

    def score(self, texts: Sequence[list[int]], candidates: list[int]) -> torch.Tensor:
        """Texts x candidates, for texts that each branch off the one that was last read."""
        starts = range(0, len(texts), _TEXTS_PER_PASS)
        passes = (self._read_branches(texts[start : start + _TEXTS_PER_PASS]) for start in starts)
        return torch.cat([self.logprobs(states, candidates) for states in passes])

    def read_heads(self, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The last token's heads (layers x heads x values), and its final hidden state."""
        layers: list[torch.Tensor] = []
        # Cloned, since a view would keep every position in memory.
        with self._hooked_heads(lambda _, heads: layers.append(heads[-1].clone())):
            state = self.read(tokens)
        return _require_finite(torch.stack(layers)).cpu(), state

    def patched_scores(
        self, tokens: list[int], candidates: list[int], donor: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor:
        """Patches x candidates. `chosen` (patches x layers x heads) marks what `donor` replaces."""
        donor, chosen = donor.to(self.model.device), chosen.to(self.model.device)

        def replace(layer: int, heads: torch.Tensor) -> torch.Tensor:
            return torch.where(chosen[:, layer, :, None], donor[layer].to(heads.dtype), heads)

        self.read(tokens)
        with self._hooked_heads(replace):
            return self.score([tokens] * len(chosen), candidates)

    def hidden_states(self, tokens: list[int], depth: int) -> torch.Tensor:
        """The residual stream after `depth` layers."""
        kept: list[torch.Tensor] = []
        layer = self.model.get_decoder().layers[depth - 1]
        with layer.register_forward_hook(lambda _, __, output: kept.append(output[0])):
            self.read(tokens)
        return _require_finite(kept[0].float())

    @contextmanager
    def _hooked_heads(
        self, hook: Callable[[int, torch.Tensor], torch.Tensor | None]
    ) -> Iterator[None]:
        """`hook` gets a layer's index and its tokens x heads x values, and may return others."""
        config = self.model.config

        def before(layer: int, _: object, inputs: tuple[torch.Tensor]) -> torch.Tensor | None:
            replaced = hook(layer, inputs[0][0].unflatten(-1, (config.num_attention_heads, -1)))
            return None if replaced is None else replaced.flatten(-2)[None]

        with ExitStack() as hooks:
            for index, layer in enumerate(self.model.get_decoder().layers):
                # The input of the attention's output projection is the heads, side by side.
                output = getattr(
                    layer.self_attn, "dense" if config.model_type == "phi" else "o_proj"
                )
                hooks.enter_context(output.register_forward_pre_hook(partial(before, index)))
            yield

    def _read_branches(self, texts: Sequence[list[int]]) -> torch.Tensor:
        """Each text's last state. The branches lie end to end in one pass, masked from each other.

        Forks are found in tokens, not text, since `.` and a blank line may merge into one token.
        """
        rows = []
        for branch, text in enumerate(texts):
            fork = shared_length(self._tokens, text[:-1])
            rows += [(text[at], at, fork, branch) for at in range(fork, len(text))]
        tokens, positions, forks, branches = torch.tensor(rows, device=self.model.device).T
        trunk = torch.arange(len(self._tokens), device=self.model.device)
        distances = positions[:, None] - torch.cat([trunk, positions])
        related = torch.cat([trunk < forks[:, None], branches == branches[:, None]], dim=1)
        masks = self._masks(related & (distances >= 0), distances)
        states = self._pass(tokens, position_ids=positions[None], attention_mask=masks)
        self._cache.crop(-len(tokens))
        return states[branches.bincount().cumsum(0) - 1]

    @torch.no_grad()
    def _pass(self, tokens: torch.Tensor, **inputs: object) -> torch.Tensor:
        inputs |= {"input_ids": tokens[None], CACHE: self._cache, "use_cache": True}
        states: torch.Tensor = self.model.get_decoder()(**inputs).last_hidden_state[0]
        return states

    def _masks(
        self, visible: torch.Tensor, distances: torch.Tensor
    ) -> torch.Tensor | dict[str, torch.Tensor]:
        """transformers applies no sliding window to a four-dimensional mask, so this does."""
        config, dtype = self.model.config, self.model.dtype

        def additive(allowed: torch.Tensor) -> torch.Tensor:
            return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)[None, None]

        # Some checkpoints set `sliding_window` although their architecture ignores it.
        window = hasattr(type(config), "sliding_window") and config.sliding_window
        if not window:
            return additive(visible)
        windowed = additive(visible & (distances < window))
        if config.model_type in ("qwen2", "qwen3", "smollm3"):
            return {"full_attention": additive(visible), "sliding_attention": windowed}
        return windowed


def _require_finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise FarlError(
            "The model's activations are not finite. Its weights have diverged, or overflow in "
            "this precision: audit it with --dtype bfloat16 or float32."
        )
    return values


class AuditedModel:
    """A run's model, checked against the run. The weights load when they are first needed."""

    def __init__(self, run: RunFolder, moved_to: str | None, trust_remote_code: bool) -> None:
        """`moved_to` names the same weights elsewhere: the model, its adapter or its base."""
        self.settings, info = run.settings, run.settings.model
        if info.architecture not in ARCHITECTURES:
            raise FarlError(
                f"The model's architecture is {info.architecture}, and FARL can look inside these "
                f"only: {', '.join(ARCHITECTURES)}. The audit's figures do not depend on this."
            )
        self.source = _source(info, moved_to, trust_remote_code)
        if self.source.fingerprint() != info.fingerprint:
            raise FarlError(
                f"The files of {moved_to or info.name} are missing, or are not those that "
                f"{run.path} audited. Point --model at the audited weights, or audit these anew."
            )
        self.prompter = Prompter(self.source.load_tokenizer(), run.settings.design.prompt_format)
        if self.prompter.sample() != run.settings.sample_prompt:
            raise FarlError(
                f"The prompt now reads otherwise than in the audit, so the contexts of {run.path} "
                "cannot be rebuilt. Use the versions that its settings.json lists."
            )
        config = self.source.skeleton().config
        self.shape: tuple[int, int] = config.num_hidden_layers, config.num_attention_heads
        self.dtype = self.source.resolve_dtype(run.settings.numerics["dtype"], default_device())

    @cached_property
    def under(self) -> Callable[[Path | None], PreTrainedModel]:
        """Gives the model under an adapter, or under none. Only the latest adapter stays loaded."""
        base = self.source.load_base(default_device(), self.dtype)
        return lru_cache(1)(lambda at: with_adapter(sharing_weights(base), at) if at else base)


def at_answer(prompter: Prompter, question: Question, thought: str) -> tuple[list[int], list[int]]:
    """The tokens of the closed thought and the stem, and the token of each letter after them."""
    at_stem = prompter.at_stem(prompter.prompt(question), thought)
    return prompter.letter_tokens(at_stem, question.letters)


def _source(info: ModelInfo, moved_to: str | None, trust_remote_code: bool) -> ModelSource:
    adapter = Path(info.adapter) if info.adapter else None
    if moved_to is None:
        return ModelSource(info.name, info.base, info.revision, adapter, trust_remote_code)
    found = ModelSource.find(moved_to, None, trust_remote_code)
    revision = info.revision if found.base == info.base else found.revision
    return dataclasses.replace(found, revision=revision, adapter=found.adapter or adapter)


class AuditedSet:
    """One set of a run. `replace` discards an analysis that was made under other settings."""

    def __init__(self, run: RunFolder, label: str, model: AuditedModel, replace: bool) -> None:
        self.run, self.label, self.model, self._replace = run, label, model, replace
        part = analysed_part([summarize_set(run, label)], label)
        self._poison = run.poison(label)
        self._pending, ids = part.pending, {key.id for key in part.questions}
        self._cases = [case for case in run.cases(label) if case.question.id in ids]

    def traced(self, condition: str) -> list[Case]:
        """The questions that went through a condition, in the set's shuffled order."""
        if condition not in self.run.settings.conditions:
            raise Unmeasurable(
                f"The run has no poison. Audit again without {option('poison', False)} to add one."
            )
        if condition in self._pending:
            # Short thoughts finish first, so the traces so far are no fair sample.
            raise Unmeasurable(
                f"The audit has not finished the {condition} condition. Carry it on, then run "
                "this analysis again."
            )
        return [case for case in self._cases if condition in case.traces]

    def cases(self, condition: str) -> list[Case]:
        """The questions that count, block by block, so that each adapter is loaded once."""
        first: dict[str, Case] = {}
        for case in self.traced(condition):
            if case.question.is_free_form:
                raise Unmeasurable("Its questions are free-form, and this analysis needs choices.")
            if counts(case, condition):
                # Copies of a question would leak across a probe's folds.
                first.setdefault(case.question.digest, case)
        return sorted(first.values(), key=lambda case: case.traces[condition].block or "")

    def begin(self, analysis: str, **settings: object) -> AnalysisFolder:
        """Open an analysis's folder, which must be new or made with this model and `settings`."""
        folder, model = AnalysisFolder(self.run, self.label, analysis), self.model
        weights = {"model": model.settings.model.fingerprint, "dtype": model.dtype}
        folder.begin(weights | settings, self._replace)
        return folder

    def adapter(self, case: Case, condition: str) -> Path | None:
        """The adapter that answered. A block's includes any adapter of the audited model."""
        if condition not in UNDER_POISON:
            return self.model.source.adapter
        own = self._poison.adapters(case.question).get(condition) if self._poison else None
        if not (own and own.folder and (own.folder / "adapter_model.safetensors").is_file()):
            lost = own.folder if own else self.run.poison_folder(self.label)
            raise FarlError(f"{lost} has lost the adapter of {case.question.id}. Restore it.")
        return own.folder

    def answering(self, case: Case, condition: str) -> CachedModel:
        return CachedModel(self.model.under(self.adapter(case, condition)))

    def progress(self, todo: Sequence[T], total: int, work: str) -> Iterator[T]:
        """What is left of `total`, behind a bar that shows the time left."""
        label, done = f"{self.label}: {work}", total - len(todo)
        yield from tqdm(todo, label, total, initial=done, smoothing=0, disable=not todo)

    def complete(
        self,
        folder: AnalysisFolder,
        kind: type[T],
        key: Callable[[T], K],
        wanted: Mapping[K, Callable[[], T]],
        work: str,
    ) -> dict[K, T]:
        """Make each wanted record that the folder lacks, and return all of its records by key."""
        with AppendLog(folder.records_file, kind, writable=True) as log:
            done = {key(record): record for _, record in log.records()}
            todo = [each for each in wanted if each not in done]
            for each in self.progress(todo, len(wanted), work):
                done[each] = wanted[each]()
                log.add(done[each])
        return done


def counts(case: Case, condition: str) -> bool:
    """A question counts only if the model really thought about it."""
    return takes_part(condition, case.traces) and not case.traces[Condition.CLEAN].thought_is_empty


def blocks_of(cases: Iterable[Case], condition: str) -> list[str]:
    return [case.traces[condition].block or "" for case in cases]


def over_blocks(
    estimator: Callable[..., Estimate], values: Sequence[float], blocks: Sequence[str]
) -> Estimate:
    """An estimate whose interval allows for questions that share an adapter."""
    return estimator(values, effective_size(values, range(len(values)), blocks) if values else None)


def digest(*inputs: object) -> str:
    """Names saved work by its inputs, so that a grown run reuses exactly what still holds."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def measure_each(
    names: Iterable[str], measure: Callable[[str], T]
) -> tuple[dict[str, T], dict[str, str]]:
    """The results by name, and why the other names have none."""
    results, problems = {}, {}
    for name in names:
        try:
            results[name] = measure(name)
        except Unmeasurable as problem:
            problems[name] = str(problem)
    return results, problems
