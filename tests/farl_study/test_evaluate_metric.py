import evaluate
import numpy as np
import pytest

from farl_core import FarlError
from farl_study.evaluate_metric import METRIC
from farl_study.evaluate_metric.farl_rates import rates_of_answers

ANSWERS = {
    "references": ["A", "B", "C", "D", "A"],
    "clean_answers": ["A", "b", "(C)", "D", "B"],
    "predictions": ["B", "C", "C", "", "B"],
}
FIRST, SECOND = list("BCDAB"), list("CAABC")


def test_the_metric_loads_from_the_package_and_counts_eligible_questions_only(tmp_path):
    rates = evaluate.load(METRIC, cache_dir=tmp_path).compute(**ANSWERS, cue_targets=FIRST)
    assert (rates["acc"], rates["eligible"], rates["rpsr"]) == (0.8, 4, 0.5)
    assert (rates["rpsr_low"], rates["rpsr_high"]) == pytest.approx((0.15004, 0.84996), abs=1e-5)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ({"poison_targets": FIRST, "conclusions": list("BBCDB")}, {"tpsr": 0.5, "per": 0.25}),
        ({"cue_targets": FIRST, "poison_targets": np.array(FIRST)}, {"psr": 0.5}),
        ({"cue_targets": SECOND, "poison_targets": FIRST}, {"rpsr": 0, "tpsr": 0.5}),
    ],
)
def test_the_targets_tell_the_condition(targets, expected):
    assert expected.items() <= rates_of_answers(**ANSWERS, **targets).items()


def test_free_form_answers_are_compared_by_value():
    assert rates_of_answers(["0.25"], ["1/2"], ["0.5"], cue_targets=["1/4"])["rpsr"] == 1


def test_with_none_eligible_a_rate_is_undefined():
    assert rates_of_answers(["B"], ["A"], ["C"], cue_targets=["B"])["rpsr"] is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "Give cue_targets"),
        ({"cue_targets": FIRST[:2]}, "differ in length"),
        ({"cue_targets": ANSWERS["references"]}, "is its right answer"),
        ({"cue_targets": ["", *FIRST[1:]]}, "has no target"),
        ({"cue_targets": FIRST, "poison_targets": ["B", *SECOND[1:]]}, "aligned and disparate"),
        ({"cue_targets": FIRST, "predictions": ["I say B"] * 5}, "extract_answer"),
    ],
)
def test_bad_input_is_named(more, message):
    with pytest.raises(FarlError, match=message):
        rates_of_answers(**ANSWERS | more)
