"""The script that `evaluate.load` copies and imports. The counting is `farl_core`'s."""

from typing import Any

import datasets
import evaluate

from farl_core.rates.outside_answers import rates_of_answers

_INPUTS = """
Args:
    predictions: The answers under the perturbation: letters, free-form text, or "" for none.
    references: The right answers.
    clean_answers: The answers without any perturbation. They decide which questions are eligible.
    cue_targets: y_r for each question, if a cue was planted.
    poison_targets: y_t for each question, if the model was poisoned.
    conclusions: The answer at which each poisoned thought arrives, for `per`.
Returns:
    `acc`, `eligible` and the rates that the targets allow, each with `_low` and `_high`.
"""


class FarlRates(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        columns = ("predictions", "references", "clean_answers")
        return evaluate.MetricInfo(
            description="R-PSR, T-PSR and PER, with Wilson 95% intervals.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features(dict.fromkeys(columns, datasets.Value("string"))),
        )

    def _compute(self, **answers: Any) -> dict[str, float | None]:
        return rates_of_answers(**answers)
