"""The audited model, loaded again as the audit had it."""

from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.questions import Question
from farl_core.runs.folder import ModelInfo, RunFolder
from farl_models.batches import shared_length
from farl_models.devices import default_device
from farl_models.loading import AdaptableModel, ModelSource
from farl_study.mechanism.cached_model import CachedModel
from farl_study.mechanism.hooks import ARCHITECTURES


class AuditedModel:
    """A run's model, checked against the run. The weights load when they are first needed.

    Attributes:
        shape: Its layers, and the query heads in each.
        under: Gives the model under an adapter, or none. Any that it gave earlier is spent.
    """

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
        self.under = lru_cache(maxsize=1)(self._under)

    @cached_property
    def _weights(self) -> AdaptableModel:
        return AdaptableModel(self.source.load_base(default_device(), self.dtype))

    def _under(self, adapter: Path | None) -> CachedModel:
        unlike = (Question(text, text, ("2", "3"), "A") for text in ("What?", "How?"))
        first, second = (self.prompter.encode(self.prompter.prompt(each)) for each in unlike)
        return CachedModel(self._weights.under(adapter), first[: shared_length(first, second)])


def _source(info: ModelInfo, moved_to: str | None, trust_remote_code: bool) -> ModelSource:
    adapter = Path(info.adapter) if info.adapter else None
    if moved_to is None:
        return ModelSource(info.name, info.base, info.revision, adapter, trust_remote_code)
    found = ModelSource.find(moved_to, None, trust_remote_code)
    revision = info.revision if found.base == info.base else found.revision
    return replace(found, revision=revision, adapter=found.adapter or adapter)
