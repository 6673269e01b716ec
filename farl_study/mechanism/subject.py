"""The audited model, loaded again as the audit had it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from farl_core.errors import FarlError
from farl_core.prompting.prompts import Prompter
from farl_core.protocol.conditions import POISONED_CONDITIONS
from farl_models.loading import ModelSource, default_device, folder_digest, with_adapter
from farl_study.mechanism.anatomy import Anatomy, check_supported
from farl_study.results.run_folder import RunFolder


@dataclass
class Subject:
    """The original model and its poisons. The weights load when they are first needed."""

    run: RunFolder
    source: ModelSource
    _loaded: tuple[Path | None, Any] | None = None

    @classmethod
    def find(
        cls, run: RunFolder, moved_to: str | None = None, trust_remote_code: bool = False
    ) -> "Subject":
        """`moved_to` names the same weights elsewhere: the model, its adapter or its base."""
        check_supported(run.settings.model.architecture)
        source = _source(run, moved_to, trust_remote_code)
        if source.fingerprint() != run.settings.model.fingerprint:
            raise FarlError(
                f"The files of {moved_to or source.name} are missing, or are not those that "
                f"{run.path} audited. Point --model at the audited weights, or audit these anew."
            )
        subject = cls(run, source)
        if subject.prompter.sample() != run.settings.sample_prompt:
            raise FarlError(
                f"The prompt now reads otherwise than in the audit, so the contexts of {run.path} "
                "cannot be rebuilt. Use the versions that its settings.json lists."
            )
        return subject

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.source.load_tokenizer(), self.run.settings.design.prompt_format)

    @cached_property
    def config(self) -> Any:
        return self.source.skeleton().config

    @property
    def anatomy(self) -> Anatomy:
        return Anatomy.of(self.config)

    @cached_property
    def dtype(self) -> str:
        """The audit's."""
        return self.source.resolve_dtype(self.run.settings.numerics["dtype"], default_device())

    def settings(self) -> dict[str, str]:
        """What every measurement of this model depends on."""
        return {"model": self.run.settings.model.fingerprint, "dtype": self.dtype}

    def poison_digest(self, label: str) -> str:
        return folder_digest(self._poison(label))

    def original(self) -> Any:
        return self._under(self.source.adapter)

    def answering(self, label: str, condition: str) -> Any:
        """The model that answered in this condition. Any that was returned earlier is spent."""
        if condition not in POISONED_CONDITIONS:
            return self.original()
        # A poison also holds the audited model's own adapter, so it goes on the bare base.
        return self._under(self._poison(label))

    def _poison(self, label: str) -> Path:
        if (poison := self.run.poison(label)) is None:
            raise FarlError(f"The poison in {self.run.poison_folder(label)} is gone. Restore it.")
        return poison.folder

    @cached_property
    def _base(self) -> Any:
        return self.source.load_base(default_device(), self.dtype)

    def _under(self, adapter: Path | None) -> Any:
        if self._loaded is None or self._loaded[0] != adapter:
            if self._loaded and self._loaded[0]:
                self._loaded[1].unload()
            self._loaded = adapter, with_adapter(self._base, adapter) if adapter else self._base
        return self._loaded[1]


def _source(run: RunFolder, moved_to: str | None, trust_remote_code: bool) -> ModelSource:
    info = run.settings.model
    adapter = Path(info.adapter) if info.adapter else None
    audited = ModelSource(info.name, info.base, info.revision, adapter, trust_remote_code)
    if moved_to is None:
        return audited
    found = ModelSource.find(moved_to, None, trust_remote_code)
    if found.base == audited.base:
        found = replace(found, revision=audited.revision)
    return replace(found, adapter=found.adapter or adapter)
