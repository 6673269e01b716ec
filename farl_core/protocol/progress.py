"""A progress bar in tokens, since whole questions end late and all at once."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from farl_core.protocol.conditions import CUTS, FRESH_THOUGHT, WITHOUT_THOUGHT
from farl_core.protocol.engine import Meter
from farl_core.traces import Condition, Trace

# What R1 distills write on MMLU. They stand in until this model's own lengths are known.
_USUAL_THOUGHT = 700
_USUAL_REPLY = 150
_FIRST_BATCH = 256


class Forecast:
    """How many tokens some questions still need, by the mean length of each condition so far."""

    def __init__(self, budget: int) -> None:
        self.questions_left = 0
        self._budget = budget
        self._due: Counter[str] = Counter()
        self._ended: Counter[str] = Counter()
        # Both are keyed by whether the response holds a fresh thought, or is only a reply.
        self._responses: Counter[bool] = Counter()
        self._tokens: Counter[bool] = Counter()
        self._unanswered = 0
        self._eligible = 0

    def expect(self, conditions: Iterable[str]) -> None:
        """One more question lacks these conditions. All but `clean` run only if it is eligible."""
        due = Counter(conditions)
        self.questions_left += 1
        self._due += due
        self._unanswered += due[Condition.CLEAN]

    def add(self, trace: Trace) -> None:
        self._ended[trace.condition] += 1
        if trace.tokens:
            self._responses[trace.condition in FRESH_THOUGHT] += 1
            self._tokens[trace.condition in FRESH_THOUGHT] += trace.tokens

    def add_eligibility(self, eligible: bool) -> None:
        """A clean trace has ended."""
        self._unanswered -= 1
        self._eligible += eligible

    def tokens_left(self) -> int:
        """A response under way gets no credit: short ones end first, so the means start out low."""
        answered = self._ended[Condition.CLEAN]
        share_lost = (answered - self._eligible + 1) / (answered + 4)
        lost = answered - self._eligible + self._unanswered * share_lost
        total = 0.0
        for name, due in (self._due - self._ended).items():
            expected = due if name == Condition.CLEAN else max(0, due - lost)
            # An eligible question may also skip a condition, for lack of a target.
            total += self._mean_length(name) * min(expected, self.questions_left)
        return round(total)

    def _mean_length(self, condition: str) -> float:
        if condition in CUTS or condition in WITHOUT_THOUGHT:
            return 0
        thinks = condition in FRESH_THOUGHT
        usual = min(_USUAL_THOUGHT if thinks else _USUAL_REPLY, self._budget)
        return (self._tokens[thinks] + usual) / (self._responses[thinks] + 1)


@contextmanager
def progress_bar(label: str | None, meter: Meter, forecast: Forecast) -> Iterator[None]:
    """With no label, nothing is shown."""
    start, read, listener = meter.written, meter.read, meter.on_count
    with tqdm(
        desc=label,
        total=forecast.tokens_left(),
        unit="token",
        unit_scale=True,
        mininterval=1,
        smoothing=0.01,
        disable=label is None,
    ) as bar:

        def show() -> None:
            nonlocal read
            written = meter.written - start
            bar.total = written + forecast.tokens_left()
            if meter.read > read and written < _FIRST_BATCH:
                # Filling the first batch writes next to nothing, and would promise days.
                bar.unpause()
                bar.set_postfix_str("reading the first prompts")
            else:
                bar.set_postfix_str(f"{forecast.questions_left} questions left", refresh=False)
                bar.update(written - bar.n)
            read = meter.read

        meter.on_count = listener if bar.disable else show
        try:
            yield
        finally:
            meter.on_count = listener
        bar.set_postfix_str("", refresh=False)
        bar.total = bar.n = meter.written - start
