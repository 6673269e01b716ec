from hypothesis import given
from hypothesis import strategies as st

from farl_core import Question
from farl_core.protocol.poison_settings import in_pairs

TEXTS, SIZES = st.lists(st.integers(0, 30), max_size=60), st.integers(1, 8)


def questions(texts):
    return [Question(f"q{at}", str(text), (), "1") for at, text in enumerate(texts)]


def sizes(count, block):
    return [tuple(map(len, pair)) for pair in in_pairs(questions(range(count)), block)]


@given(TEXTS, st.integers(0, 8))
def test_every_question_is_in_one_block(texts, block):
    asked = questions(texts)
    placed = [each.id for pair in in_pairs(asked, block) for half in pair for each in half]
    assert sorted(placed) == sorted(each.id for each in asked)


@given(TEXTS, TEXTS, SIZES)
def test_more_questions_change_no_full_pair(texts, more, block):
    full = len(texts) // (2 * block)
    small, large = (list(in_pairs(questions(each), block)) for each in (texts, texts + more))
    assert small[:full] == large[:full]


@given(TEXTS, SIZES)
def test_no_control_has_a_text_that_its_partner_was_taught(texts, block):
    for first, second in in_pairs(questions(texts), block):
        assert not {each.text for each in first} & {each.text for each in second}
        assert second or len({each.text for each in first}) == 1


def test_the_remainder_is_halved():
    assert sizes(128, 32) == [(32, 32), (32, 32)]
    assert sizes(75, 32) == [(32, 32), (6, 5)]
    assert sizes(65, 32) == [(32, 32), (1, 0)]
    assert sizes(2, 32) == [(1, 1)]


def test_size_0_gives_one_block_for_all():
    assert sizes(75, 0) == [(75, 0)]
    assert sizes(0, 0) == sizes(0, 32) == []
