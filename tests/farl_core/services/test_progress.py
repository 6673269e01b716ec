from farl_core.protocol.conditions import ORIGINAL_CONDITIONS, TraceSettings
from farl_core.protocol.decoding import Decoding
from farl_core.protocol.engine import Meter, progress_bar
from farl_core.protocol.experiment import Experiment
from farl_core.protocol.format_detection import detect_prompt_format
from farl_core.question_sets import load_questions
from tests.support.scripted import ASKED, BUDGET, ScriptedEngine, ScriptedModel


def test_the_bar_counts_tokens_before_any_trace_has_ended(capsys):
    meter = Meter(written=10**6)
    with progress_bar("chains", 10, meter):
        meter.count(written=1300)
    assert "0/10" in (shown := capsys.readouterr().err)
    assert "1,300 tokens written" in shown


def test_the_bar_ends_full_though_some_questions_skip_conditions(capsys):
    engine = ScriptedEngine(ScriptedModel())
    prompt_format = detect_prompt_format(engine.tokenizer, lambda: engine)
    experiment = Experiment(engine, TraceSettings(prompt_format, Decoding(max_tokens=BUDGET)))
    experiment.run(load_questions("chains", limit=ASKED), ORIGINAL_CONDITIONS, "chains")
    traces = ASKED * 3 + 11 * 6  # Eleven questions are eligible for the six disturbed conditions.
    assert f"{traces}/{traces}" in capsys.readouterr().err
