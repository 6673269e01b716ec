"""Checks that an adapter is really applied, and in whole."""

from pathlib import Path

from peft import load_peft_weights

from farl_core.errors import FarlError, option
from farl_core.protocol.engine import Engine, Score, ask


def check_vllm_applies(adapter: Path) -> None:
    """vLLM skips an adapter's embeddings and output layer, with no more than a line in its log."""
    for name in load_peft_weights(str(adapter), "cpu"):
        if "lora_embedding_" in name or "lm_head.lora_" in name:
            raise FarlError(
                f"The adapter {adapter} has {name}, which vLLM would leave out. Run it on "
                f"transformers ({option('backend', 'hf')}), or merge it into its base in float32."
            )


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
