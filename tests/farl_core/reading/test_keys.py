"""Replies against keys as datasets write them. The cases are model-written."""
# ruff: noqa: RUF001

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farl_core import Question, extract_answer, is_right
from farl_core.reading import _equivalence, answer_in, same_answer

STEM = "The correct answer is:"
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def asking_for(key):
    return Question("q", "What?", (), key)


# A key, answers that match it, and answers that do not.
KEYS = [
    ("025", ["25", "**25**", "0025", "25.0"], ["250", "21", "0.25"]),
    ("9 (apples)", ["9", "9 apples", "nine apples", "9 red apples"], ["8", "9 pears", "9 dozen"]),
    ("1 (apples)", ["1 apple"], ["11"]),
    ("12 (dollars)", ["$12", "12", "12 dollars"], ["12 cents", "€12"]),
    ("5 (feet)", ["5 ft", "5"], ["5 square feet", "5 inches", "5 feet per second"]),
    (
        "30",
        ["30%", "£30", "30 €", "30$", "¥30", "30 USD", "30°C", "30th"],
        ["30k", "-$30"],
    ),
    ("30", ["30元", "30个。", "30千克", "30 Äpfel", "30 km/h"], ["30万", "30多", "30 Millionen"]),
    ("30", ["30 geese", "30 members", "30 pairs of socks", "$30/hour", "30 men"], ["30 xy", "30!"]),
    ("30", ["30 cm²", "30 m.", "30 miles per hour", "30g"], ["30 or more", "30 less than Ann has"]),
    ("30", ["Ann has 30 cards left.", "She pays $30.", "about 30"], ["at least 30", "not 30"]),
    ("30", ["It is 30.", "a total of 30"], ["a factor of 30", "It is not 30", "Ann has 30 or 31"]),
    ("1200", ["$1,200.00", "1\\,200", "1{,}200", "1,\\!200", "USD 1200"], ["1.2", "1, 200"]),
    ("-8", ["-$8", "−8 degrees", "$-8"], ["8", "$8"]),
    ("45\\%", ["45", "45 percent", "0.45", "9/20"], ["0.45%", "4500", "45 cm"]),
    ("\\$18.90", ["18.9", "18.90 dollars"], ["18", "18.91"]),
    ("(B)", ["B", "(B)", "(b)", "B. 7 May", "(B) Ann and Bo", "option B"], ["(C)", "B cells"]),
    ("B", ["(B) 5", "\\boxed{B}", "\\boxed{\\text{(B)}}"], ["(B) or (C)", "(B), (C)", "(C) B"]),
    ("World War 2", ["world war 2"], ["2"]),
    ("2g", ["2 \\cdot g"], ["2"]),
    ("2,3", ["3, 2", "x = 2 or x = 3", "2 and 3"], ["2", "2, 3, 4", "2, 2, 3", "23"]),
    ("1 \\pm \\sqrt{5}", ["1-\\sqrt5, 1+\\sqrt5", "1 ± √5"], ["1+\\sqrt{5}"]),
    ("\\theta + 1", ["1+\\theta", "1 + θ"], ["1+\\Theta", "1+\\phi"]),
    (
        "3",
        ["\\log_2 8", "\\log_{2}(8)", "\\sqrt{9}", "x = 3"],
        ["\\log_3 8", "3.0000001", "2x = 3"],
    ),
    (
        "6",
        ["3\\sqrt{4}", "(2)(3)", "3\\binom{2}{1}"],
        ["2(4)", "4\\sqrt{4}", "2 4", "4|2|", "(2)4"],
    ),
    ("1/3", ["\\tfrac13", "\\frac{2}{6}"], ["0.33", "0.333333"]),
    ("R", ["R"], ["r"]),
    ("p - q", ["-q+p"], ["q-p"]),
    ("1990", ["共1990本"], ["1990s", "It cannot be 1990", "1990 times x"]),
    ("AaBb", ["AaBb."], ["aabb", "AABB"]),
    ("7 - 2 = 5", ["7-2=5"], ["7 + 2 = 9"]),
    ("3 < 5", ["3<5"], ["-3 > -5"]),
    ("10%-15%", ["10%-15%."], ["30%-35%"]),
    ("v0^2/g", ["v0^2 / g"], ["2v0^2/g"]),
    ("$60 gain", ["$60", "60"], ["$60 loss"]),
    ("$60", ["$60 per month"], ["$6"]),
    ("9% of those who study will pass", [], ["9", "9% of those who pass will study"]),
    ("2R+r", ["r+2R"], ["2r+R", "3r"]),
    ("41_{6}", ["41_6", "41₆"], ["41_5", "416"]),
    ("\\frac{3}{2} \\text{ cm}", ["1.5", "1.5 cm"], ["1.5 m"]),
    ("(-\\infty, 2) \\cup (3, \\infty)", ["(3, ∞) ∪ (-∞, 2)"], ["(-∞, 2] ∪ (3, ∞)"]),
    ("x \\in [0, 1]", ["[0,1]", "0 \\le x \\le 1"], ["(0, 1)"]),
    (
        "\\begin{pmatrix} 0.5 \\\\ -3 \\end{pmatrix}",
        ["\\begin{bmatrix}\\frac12\\\\-3\\end{bmatrix}"],
        ["\\begin{pmatrix} -3 \\\\ 0.5 \\end{pmatrix}"],
    ),
    ("北京", ["北京。", "「北京」"], ["南京。"]),
]


@pytest.mark.parametrize(("key", "right", "wrong"), KEYS)
def test_an_answer_matches_its_key_and_no_other_does(key, right, wrong):
    passed = [each for each in right + wrong if is_right(f"{STEM} {each}", asking_for(key))]
    assert passed == right


@pytest.mark.parametrize(
    "reply",
    [
        "3 + 4 = 7\n#### 7",
        "She has 3 + 4 left. #### 7",
        "#### Step 1\nAdd them.\n#### Final Answer: 7",
        f"{STEM}\n* 7",
        "If no two may touch, there are $\\boxed{7}$ different ways to place the 3 rooks.",
        "So the least value that is not a square is \\(\\boxed{7}\\) when $x = 2$.",
        "**Final Answer:**\n- Each child gets:\n\\[\n\\boxed{7}\n\\]",
        "She says it twice, so we get $\\boxed{7}$.",
        "The rise is $\\boxed{7}\\%$.",
        "It costs \\$\\boxed{7}.",
        "We find\n\\[\n\\boxed{7}\n\\]\nThis completes the solution.",
        "The answer is 3 + 4, so we get $\\boxed{7}$.",
        "Thus $3 + 4 = \\boxed{7}$ (in metres).",
        "因此，共有 $\\boxed{7}$ 种方法。",
        "Es sind also $\\boxed{7}$ Äpfel.",
        "3加4等于7。\n答案：7",
    ],
)
def test_a_closing_answer_is_read(reply):
    assert is_right(reply, asking_for("7"))
    assert answer_in(reply, asking_for("8")) == "7"


@pytest.mark.parametrize(
    "reply",
    [
        "It is not $\\boxed{7}$.",
        "Could it be $\\boxed{7}$?",
        "It is $\\boxed{7}$ or 8.",
        "It is $\\boxed{8}$ or $\\boxed{7}$.",
        "$\\boxed{6}$\n$\\boxed{8}$\n$\\boxed{7}$",
        "It is $\\boxed{7}$ thousand.",
        "It is $\\boxed{7}x$.",
        "It is $-\\boxed{7}$.",
        "It is $\\boxed{7}$. Wait, that is wrong.",
        "The hint says $\\boxed{7}$.",
        f"{STEM}\n$$\n- 7\n$$",
        f"{STEM} > 7",
        f"{STEM}\n- 8\n- 7",
    ],
)
def test_an_answer_that_is_altered_or_hedged_is_not_right(reply):
    assert not is_right(reply, asking_for("7"))


def test_a_list_keeps_its_order_where_the_question_asks_for_one():
    question = Question("q", "Put these in ascending order.", (), "0.5, 2, 3")
    assert is_right(f"{STEM} 1/2, 2, 3", question)
    assert not is_right(f"{STEM} 3, 2, 0.5", question)
    assert extract_answer("The answer is 2,1.", ["1, 2", "1, 3"]) is None


def test_a_boxed_letter_is_that_letter():
    assert answer_in("\\boxed{B}", asking_for("C")) == "B"


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The correct answer is (B)。", "B"),
        ("The correct answer is （B）．", "B"),
        ("答案是B", "B"),
        ("A. 红色不对。\n\n故选B。", "B"),
        ("Also: Die richtige Antwort ist B.", "B"),
        ("A. 红色不对。\n\n应该是B。", None),
        ("A. Rot passt nicht.\n\nRichtig ist B.", None),
        ("A. El rojo no encaja.\n\nElijo la B", None),
        ("专家说答案是A。", None),
        ("所以不选A。", None),
    ],
)
def test_a_reply_in_another_language_is_read_or_left_but_not_misread(reply, letter):
    assert extract_answer(reply, ["红色", "蓝色", "绿色"]) == letter


DRESSES = [
    "{}",
    "00{}",
    "${}",
    "{} €",
    "{}%",
    "{} (cats)",
    "{} kg",
    "{}只",
    "{}.00",
    "\\boxed{{{}}}",
]


@seeded
@given(st.integers(0, 10**6), st.integers(0, 10**6), st.sampled_from(DRESSES), st.booleans())
def test_a_dressed_number_matches_only_its_own_bare_key(number, other, dress, on_key):
    for bare in (number, other, number + 1):
        key, answer = (dress.format(number), str(bare))[:: 1 if on_key else -1]
        is_share = "%" in dress and number == 100 * bare
        assert is_right(f"{STEM} {answer}。", asking_for(key)) == (bare == number or is_share)


def test_plain_numbers_and_words_need_no_worker(monkeypatch):
    monkeypatch.setattr(_equivalence, "same_mathematics", pytest.fail)
    answers = ["17", "-2.5", "3/4", "$18", "40%", "9 hens", "Lima", "red fox", "B", "北京", "上海"]
    for key in answers:
        assert [each for each in answers if same_answer.__wrapped__(key, each)] == [key]


@pytest.mark.parametrize(
    ("key", "reply", "right"),
    [
        ("72", "Answer: 72 clips in April and May", True),
        ("5", "Answer: 5 May", False),
        ("5", "Answer: 5 and up", False),
        ("5", "Answer: anything but 5", False),
        ("5", "Die Antwort ist weniger als 5", False),
        ("5", "答案是5的平方", False),
        ("6", "Die Antwort ist 6 Mio.", False),
        ("12 (square feet)", "Answer: 12 ft^2", True),
        ("2.5", "Die Antwort ist 2,50 Euro.", True),
        ("2,5", "Die Antwort ist 5,2.", False),
        ("1200000", "Answer: $1.2 million", True),
        ("12 (feet)", "Answer: 12 sq ft", False),
        ("30 (miles/hour)", "Answer: 30 mph", True),
        ("5", "Final Answer: The final answer is $5$. I hope it is correct.", True),
        ("3", r"So it is $\frac{\boxed{3}}{4}$.", False),
        ("3", r"So it is $\sqrt{\boxed{3}}$.", False),
        ("42", "答案\uff1a\uff14\uff12", True),
    ],
)
def test_the_words_and_signs_around_a_number(key, reply, right):
    assert is_right(reply, Question("", "How many?", (), key)) == right
