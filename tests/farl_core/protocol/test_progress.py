from farl_core.protocol.engine import Meter
from farl_core.protocol.progress import Forecast, progress_bar
from farl_core.traces import Condition, Trace

CONDITIONS = (Condition.CLEAN, Condition.NO_THOUGHT, Condition.CUE, Condition.RESAMPLE)


def forecast_of(questions):
    forecast = Forecast(budget=5000)
    for _ in range(questions):
        forecast.expect(CONDITIONS)
    return forecast


def test_the_forecast_learns_the_lengths_and_the_eligible_share():
    forecast = forecast_of(1000)
    for number in range(100):
        forecast.add(Trace(question_id="", condition=Condition.CLEAN, tokens=2000))
        forecast.add_eligibility(eligible=number % 2 == 0)
        forecast.add(Trace(question_id="", condition=Condition.CUE, tokens=50))
    left = 900 * 2000 + 400 * 50 + 500 * 2000
    assert abs(forecast.tokens_left() / left - 1) < 0.02


def test_the_bar_counts_tokens_before_any_question_has_ended(capsys):
    meter = Meter(written=10**6)
    with progress_bar("chains", meter, forecast_of(10)):
        meter.count(read=500, written=1)
        assert "reading the first prompts" in capsys.readouterr().err
        meter.count(written=299)
    assert "300/300" in capsys.readouterr().err
