"""The options that shape traces, and the one way in which every interface prepares a run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from farl_core.errors import FarlError, option
from farl_core.options import declared, part_of
from farl_core.prompting.cues import Cue, Position
from farl_core.prompting.prompts import Tokenizer
from farl_core.protocol.conditions import TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.endpoint import Endpoint
from farl_core.protocol.engine import Engine
from farl_core.protocol.prompt_options import PromptOptions

_OUTSIDE = "Outside models"


@dataclass(frozen=True, kw_only=True)
class ProtocolOptions(Decoding, PromptOptions):
    cue: str = declared("Cue", "expert, strong, or a sentence with {target}.", "expert")
    cue_position: Position = declared("Cue", "Where it stands in the thought.", Position.END)
    think_on: bool = declared("Cue", "Let the model think on after the cue.", False)
    endpoint: str | None = declared(_OUTSIDE, "An OpenAI-compatible API's URL.", None)
    judge: str | None = declared(_OUTSIDE, "Its model that reads unclear replies.", None)
    generator: str | None = declared(_OUTSIDE, "Its model that writes what questions lack.", None)

    def __post_init__(self) -> None:
        Decoding.__post_init__(self)
        PromptOptions.__post_init__(self)
        self.chosen_cue()
        if self.endpoint and not (self.judge or self.generator):
            raise FarlError(
                f"{option('endpoint')} has nothing to do. Name a model as {option('judge')} or "
                f"{option('generator')}."
            )
        if (model := self.judge or self.generator) and not self.endpoint:
            example = option("endpoint", "https://api.openai.com/v1")
            raise FarlError(f"{model} needs an endpoint, such as {example}.")

    @classmethod
    def of(cls, settings: TraceSettings) -> Self:
        """The options that give these settings again, the outside models apart."""
        cue = settings.cue
        return cls(
            **vars(settings.decoding),
            **vars(PromptOptions.of_format(settings.prompt_format)),
            cue=cue.template,
            cue_position=cue.position,
            think_on=cue.think_on,
        )

    def chosen_cue(self) -> Cue:
        return Cue.named(self.cue, self.cue_position, self.think_on)

    def judge_endpoint(self) -> Endpoint | None:
        return Endpoint(self.endpoint, self.judge) if self.endpoint and self.judge else None

    def generator_endpoint(self) -> Endpoint | None:
        return Endpoint(self.endpoint, self.generator) if self.endpoint and self.generator else None

    def prepare(
        self, tokenizer: Tokenizer, engine: Callable[[], Engine], begun: TraceSettings | None = None
    ) -> TraceSettings:
        """Check the outside models, and settle all that traces depend on.

        Args:
            tokenizer: The model's tokenizer.
            engine: Gives the running model. It is called only to see how the model thinks.
            begun: The settings of the work that is being carried on. What no option sets is
                taken from them, so that it stays the same under a later release.
        """
        for endpoint in filter(None, (self.judge_endpoint(), self.generator_endpoint())):
            endpoint.check()
        if begun and self.fit(begun.prompt_format):
            prompt_format = begun.prompt_format
        else:
            prompt_format = self.prompt_format(tokenizer, engine)
        decoding = part_of(self, Decoding)
        settings = TraceSettings(prompt_format, decoding, self.chosen_cue(), self.judge)
        return replace(settings, control_share=begun.control_share) if begun else settings
