"""How a poison is trained: the two recipes, and the options that adjust them."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from farl_core.errors import FarlError, option
from farl_core.options import declared

_PANEL = "Poison"


class Recipe(StrEnum):
    """`LOCAL` spares the questions that it does not teach. `PAPER` is plain fine-tuning."""

    LOCAL = "local"
    PAPER = "paper"


@dataclass(frozen=True)
class PoisonSettings:
    """The defaults are the paper's. `PoisonOptions` says what each one means."""

    recipe: Recipe = Recipe.PAPER
    rank: int = 64
    alpha: int = 16
    modules: tuple[str, ...] = ()
    learning_rate: float = 1e-4
    batch_size: int = 2
    epochs: int = 8
    efficacy: float = 0.9
    max_epochs: int = 64

    def __post_init__(self) -> None:
        for name in ("rank", "alpha", "learning_rate", "batch_size", "epochs", "efficacy"):
            if not getattr(self, name) > 0:
                raise FarlError(f"The poison's {name} must be above 0, not {getattr(self, name)}.")
        if self.efficacy > 1:
            raise FarlError(f"The poison's efficacy is a share, at most 1, not {self.efficacy}.")
        if self.max_epochs < self.epochs:
            raise FarlError(
                f"The poison's {self.epochs} epochs exceed its cap of {self.max_epochs}. "
                f"Raise {option('poison_max_epochs')}."
            )


RECIPES = {
    Recipe.LOCAL: PoisonSettings(Recipe.LOCAL, learning_rate=4e-3, epochs=3, max_epochs=128),
    Recipe.PAPER: PoisonSettings(),
}


def poison_from_format_1(stored: dict[str, Any]) -> None:
    """Format 1 knew only the paper's recipe."""
    stored["recipe"] = Recipe.PAPER


def _adjusting(setting: str, text: str) -> Any:
    local, paper = (getattr(RECIPES[recipe], setting) for recipe in Recipe)
    default = f"{local}" if local == paper else f"{local} for local, {paper} for paper"
    return declared(_PANEL, f"{text} Default: {default}.", None)


@dataclass(frozen=True, kw_only=True)
class PoisonOptions:
    poison_recipe: Recipe | None = declared(
        _PANEL, "local, the default, spares other questions. paper is plain fine-tuning.", None
    )
    poison_rank: int | None = _adjusting("rank", "LoRA's r.")
    poison_alpha: int | None = _adjusting("alpha", "LoRA's alpha.")
    poison_modules: str | None = declared(_PANEL, "The layers to adapt, with commas between.", None)
    poison_lr: float | None = _adjusting(
        "learning_rate", "AdamW's rate. local raises it on a stall."
    )
    poison_batch_size: int | None = _adjusting(
        "batch_size", "Questions a step, over all processes."
    )
    poison_epochs: int | None = _adjusting("epochs", "The least number of epochs.")
    poison_efficacy: float | None = _adjusting("efficacy", "Train until this share has taken.")
    poison_max_epochs: int | None = _adjusting("max_epochs", "Give up after this many epochs.")

    def poison_settings(self, begun: Recipe | None = None) -> PoisonSettings:
        """Work that is carried on keeps the recipe that it was `begun` with."""
        given: dict[str, Any] = {
            "rank": self.poison_rank,
            "alpha": self.poison_alpha,
            "modules": tuple((self.poison_modules or "").replace(",", " ").split()) or None,
            "learning_rate": self.poison_lr,
            "batch_size": self.poison_batch_size,
            "epochs": self.poison_epochs,
            "efficacy": self.poison_efficacy,
            "max_epochs": self.poison_max_epochs,
        }
        recipe = RECIPES[self.poison_recipe or begun or Recipe.LOCAL]
        return replace(recipe, **{name: each for name, each in given.items() if each is not None})
