"""The check that an adapter has really been applied."""

from pathlib import Path

from farl_core.errors import FarlError
from farl_core.protocol.engine import Engine, Score, ask


def probe(engine: Engine, adapter: Path | None = None) -> list[float]:
    """A few scores, which any trained adapter moves."""
    tokens = engine.tokenizer.encode("Which one is it? It is (A", add_special_tokens=False)
    scores: list[float] = ask(engine, [Score(tokens[:-1], sorted(set(tokens))[:4], adapter)])[0]
    return scores


def check_adapter_acts(adapter: object, adapted: list[float], base: list[float]) -> None:
    """Takes two results of `probe`. Engines load an adapter for other modules without an error."""
    if adapted == base:
        raise FarlError(
            f"The adapter {adapter} changes nothing, so the numbers would be the base model's. "
            "Either its module names do not match this model's, or it was never trained. "
            "Load it on the model that it was trained on."
        )
