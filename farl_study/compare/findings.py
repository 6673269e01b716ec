"""Which model differs from the baseline, and in what, as sentences."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from farl_study.compare.comparison import Comparison, Contrast
from farl_study.report.page import Block, Facts
from farl_study.results.groups import NO_SPLIT
from farl_study.results.labels import METRIC_LABELS

HEADLINE_METRICS = ("acc", "needs_thought", "rpsr", "tpsr", "per")
_LEVEL = 0.05
_NAMES = METRIC_LABELS | {"acc": "accuracy", "needs_thought": "need for its thought"}


def findings(comparison: Comparison) -> list[Block]:
    """A line for each kind of question and run, and then the rule by which they were written."""
    contrasts = {
        (scope, run): {name: comparison.contrast(run, scope, name) for name in HEADLINE_METRICS}
        for scope in comparison.scopes
        for run in comparison.runs[1:]
    }
    tests = max(1, sum(c.difference.defined for row in contrasts.values() for c in row.values()))
    lines = defaultdict[str, list[str]](list)
    for (scope, run), row in contrasts.items():
        sets = [":".join(each).removesuffix(f":{NO_SPLIT}") for each in scope.shared_sets]
        said = _sentences(run.name, comparison.baseline.name, row, _LEVEL / tests)
        lines[f"{scope.name} ({', '.join(sets) or 'none shared'})"].append(" ".join(said))
    rule = (
        "A difference is taken over the questions that count for both models, so it need not "
        f"equal the gap in the table below. It is stated if its paired test has p < {_LEVEL} "
        f'after Bonferroni\'s correction for these {tests} tests, and with "may" if only before '
        "it. No clear difference is no proof of equality."
    )
    return [Facts({scope: "\n".join(said) for scope, said in lines.items()}), rule]


def _sentences(
    run: str, baseline: str, contrasts: Mapping[str, Contrast], corrected_level: float
) -> Iterator[str]:
    clear: list[str] = []
    possible: list[str] = []
    untested: list[str] = []
    for metric, (_, _, difference, p) in contrasts.items():
        change = difference.estimate.value
        # Differences that do not vary allow no test, which matters unless they are all 0.
        if change is None or (p is None and change):
            untested.append(_NAMES[metric])
        elif p is not None and p < _LEVEL:
            way = "higher" if change > 0 else "lower"
            phrase = f"a {way} {_NAMES[metric]} ({change:+.2f})"
            (clear if p < corrected_level else possible).append(phrase)
    if clear:
        yield f"Against {baseline}, {run} has {_joined(clear)}."
    elif len(untested) < len(contrasts):
        yield f"{run} shows no clear difference from {baseline}."
    if possible:
        yield f"It may have {_joined(possible)}."
    if untested:
        yield f"For {run}, {_joined(untested)} could not be tested."


def _joined(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
