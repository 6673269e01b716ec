"""The options that shape traces, and the one way in which every interface prepares a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from farl_core.prompting.cues import Cue
from farl_core.prompting.prompts import PromptFormat, Tokenizer
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.engine import Engine
from farl_core.protocol.prompt_options import PromptOptions
from farl_core.services.endpoint import OutsideModels


@dataclass(frozen=True, kw_only=True)
class ProtocolOptions:
    prompting: PromptOptions = field(default_factory=PromptOptions)
    decoding: Decoding = field(default_factory=Decoding)
    cue: Cue = field(default_factory=Cue)
    outside: OutsideModels = field(default_factory=OutsideModels)

    @classmethod
    def of(cls, design: TraceSettings) -> Self:
        """The options that give these settings again, the outside models apart."""
        prompting = PromptOptions.of_format(design.prompt_format)
        return cls(prompting=prompting, decoding=design.decoding, cue=design.cue)

    def prepare(
        self, tokenizer: Tokenizer, engine: Callable[[], Engine], known: PromptFormat | None = None
    ) -> TraceSettings:
        """Check the outside models, and settle all that traces depend on.

        Args:
            tokenizer: The model's tokenizer.
            engine: Gives the running model. It is called only to see how the model thinks.
            known: The model's format in earlier work, which is kept if it fits these options.
        """
        self.outside.check()
        if not (known and self.prompting.fit(known)):
            known = self.prompting.prompt_format(tokenizer, engine)
        return TraceSettings(known, self.decoding, self.cue, self.outside.judge)
