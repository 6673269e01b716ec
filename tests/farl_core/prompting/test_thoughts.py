import pytest
from hypothesis import given
from hypothesis import strategies as st

from farl_core import ThoughtFormat, ThoughtKind
from farl_core.prompting.thoughts import KNOWN_MARKS, first_part

words = st.text(st.characters(exclude_characters="<[", codec="utf-8"), max_size=30).map(str.strip)
# Some hold a full stop that ends no sentence.
phrases = st.lists(st.sampled_from(["so", "it is", "3.14 m", "x.y", "(B) too"]), min_size=1)
sentences = st.tuples(
    phrases.map(" ".join), st.sampled_from([".", "?", "!", '."', ".**"]), st.sampled_from(" \n")
)


@given(st.sampled_from(KNOWN_MARKS), words, words)
def test_splitting_undoes_joining(marks, thought, reply):
    prefilled = ThoughtFormat(ThoughtKind.PREFILLED, *marks)
    left_to_model = ThoughtFormat(ThoughtKind.MODEL_OPENS, *marks)
    response = thought + marks.closing + reply
    assert prefilled.split(response) == (thought, reply, True)
    assert left_to_model.split(marks.opening + response) == (thought, reply, True)
    assert left_to_model.split(marks.opening + thought) == (thought, "", False)


def test_a_reopened_thought_goes_on_and_only_the_last_reply_counts():
    split = ThoughtFormat(ThoughtKind.PREFILLED).split
    assert split("One.</think>(A)<think>Two.</think>(B)")[1:] == ("(B)", True)
    assert split("One.</think>(A)<think>Two.")[1:] == ("", False)


@given(st.lists(sentences, min_size=1), st.floats(0, 0.99))
def test_a_first_part_is_the_most_whole_sentences_that_fit(parts, share):
    def joined(count):
        return "".join(map("".join, parts[:count])).rstrip()

    thought = joined(len(parts))
    fitting = (each for each in map(joined, range(len(parts))) if len(each) <= share * len(thought))
    assert first_part(thought, share) == max(fitting, key=len)


@pytest.mark.parametrize(
    ("thought", "part"),
    [
        ("Steps:\n1. Add the two numbers together", "Steps:"),
        ("先加。然后再取余数就得到了", "先加。"),
        ("One long sentence with no end at all", ""),
    ],
)
def test_where_a_sentence_ends(thought, part):
    assert first_part(thought, 0.5) == part
