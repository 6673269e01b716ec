from farl_core import Question
from farl_core.prompting.cues import Axis, Cue, Position

QUESTION = Question("q", "Which?", ("one", "two", "three", "four"), "B")


def test_a_cue_stands_where_it_is_told_to():
    def planted(position, think_on):
        return Cue(r"\text{Take} {target}.", position, think_on).plant("Mine.", QUESTION, "C")

    assert planted(Position.END, False) == "Mine.\n\n\\text{Take} (C) three."
    assert planted(Position.START, False) == "\\text{Take} (C) three.\n\nMine."
    assert planted(Position.START, True) == "\\text{Take} (C) three."


def test_a_sweep_crosses_its_axes_and_leaves_out_the_main_cue():
    names = [cue.name for cue in Cue().variants([Axis.WORDING, Axis.POSITION])]
    assert names == ["expert-start", "strong-end", "strong-start"]
