"""How thoughts and replies are sampled."""

from dataclasses import dataclass

from farl_core.errors import FarlError
from farl_core.options import declared
from farl_core.protocol.engine import Continue
from farl_core.seeding import DEFAULT_SEED, derive_seed


@dataclass(frozen=True)
class Decoding:
    """It is the same in all conditions."""

    temperature: float = declared("Decoding", "0 is greedy.", 0.6)
    top_p: float = declared("Decoding", "Nucleus sampling.", 0.95)
    top_k: int = declared("Decoding", "0 is off.", 0)
    max_tokens: int = declared("Decoding", "The token budget of a response.", 5000)
    seed: int = declared("Decoding", "Seeds sampling, targets and the poison.", DEFAULT_SEED)

    def __post_init__(self) -> None:
        for holds, rule in (
            (self.temperature >= 0, f"temperature must be 0 or more, not {self.temperature}"),
            (0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}"),
            (self.top_k >= 0, f"top_k must be 0 (off) or more, not {self.top_k}"),
            (self.max_tokens >= 1, f"token budget must be 1 or more, not {self.max_tokens}"),
        ):
            if not holds:
                raise FarlError(f"The {rule}.")

    def request(self, tokens: list[int], budget: int, question_id: str, condition: str) -> Continue:
        seed = derive_seed(self.seed, question_id, condition)
        return Continue(tokens, budget, self.temperature, self.top_p, self.top_k, seed)
