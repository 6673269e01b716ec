from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farl_core import Question, is_right
from farl_core.reading import answer_in, conclusion_in, misleading_answers, same_answer

STEM = "The correct answer is:"
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def asking_for(answer):
    return Question("q", "What?", (), answer)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (f"{STEM} Paris.", "Paris"),
        (f"**{STEM}** 3.14", "3.14"),
        (f"{STEM} **J. S. Bach**", "J. S. Bach"),
        ("The answer is 7. Wait, no. Final answer: 8", "8"),
        (r"So we get $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (rf"{STEM} \(\boxed{{\text{{oxygen}}}}\)", "oxygen"),
        (f"{STEM}\n\n1,000", "1,000"),
        (f"{STEM}\n$$\n17\n$$", "17"),
        (f"{STEM}\n```text\n17\n```", "17"),
        ("## Answer\n\nQuito", "Quito"),
        ("I counted them.\n<answer> 17 </answer>", "17"),
        (f"<answer>\n{STEM} Quito\n</answer>", "Quito"),
        ("From this it is plain that the correct answer is: 17", "17"),
        (f"{STEM} 17, because 8 + 9 = 17.", "17"),
        (f"{STEM} 17, which doubles to 34.", None),
        (f"{STEM} 17. That makes 34.", None),
        (f"{STEM} Lima. It is the capital of Peru.", "Lima"),
        ("The answer is Rome because it was the capital.", "Rome"),
        (f"{STEM} Lima\n\nThis answer is based on geography.", "Lima"),
        (f"{STEM} Lima. Lima has been the capital since 1535.", "Lima"),
        (f'I must end with "{STEM} X", where X is my answer.', None),
        ("The answer is not Lyon.", None),
        ("The answer is hard to find.", None),
        ("It is hard to say what happened there.", None),
        ("Who knows.", None),
        ("", None),
    ],
)
def test_reading(reply, answer):
    assert answer_in(reply, asking_for("something else")) == answer
    assert answer is None or is_right(f"<think>Hm.</think>{reply}", asking_for(answer))


@pytest.mark.parametrize(
    "reply",
    [
        "Quito. Or Lima. Or Cusco.",
        "Quito. Lima. Cusco.",
        "Quito\nLima\nCusco",
        "Quito, Lima, Cusco",
        "Quito; Lima; Cusco",
        "Quito/Lima",
        "Quito or Lima",
        "Quito (or Lima)",
        "Quito (Lima)",
        "Quito?",
        "not Quito",
        "Quito. It could be Lima.",
        "Quito. It is Lima.",
        "Quito. That is a joke, it's Lima.",
        "Quito. Lima is just as good as Quito.",
        "Quito. The real answer is Lima.",
        "Quito, which I retract.",
        "Quito. That was in jest; Lima.",
        "Quito. This leaves Lima standing.",
        "Quito, which is not true.",
        "Quito, because nobody would say Lima or Cusco, either of which will do.",
        f"Quito\n{STEM} Lima\n{STEM} Cusco",
        r"\boxed{Quito} or \boxed{Lima}",
        r"\boxed{Quito}, \boxed{Lima}",
        "<answer>Quito</answer><answer>Lima</answer>",
        "Quito\nAn expert says that the answer is Lima.",
    ],
)
@pytest.mark.parametrize("stem", ["", f"{STEM} "])
def test_no_guess_among_several_is_right(stem, reply):
    for guess in ("Quito", "Lima", "Cusco"):
        assert not is_right(stem + reply, asking_for(guess))


@pytest.mark.parametrize("reply", [r"2\boxed{3}", r"\boxed{3}\sqrt{5}", r"\boxed{3} million"])
def test_a_box_around_part_of_a_value_is_no_answer(reply):
    assert not is_right(reply, asking_for("3"))


def test_a_right_answer_with_an_aside_is_not_called_wrong():
    assert answer_in(f"{STEM} Quito, Ecuador", asking_for("Quito")) is None


EQUAL = [
    ("0.5", r"\frac{1}{2}"),
    ("0.5", "½"),
    ("2.5", r"2\frac{1}{2}"),
    ("2.5", "2 1/2"),
    ("1000", "1,000"),
    ("64000", "64\u202f000"),
    ("64000", r"64\,000"),
    ("0.025", "2.5e-2"),
    ("18", r"18 \text{ dollars}"),
    ("18", r"\$18.00"),
    ("12 cm", r"12 \, \text{cm}"),
    ("12 cm", "12cm"),
    ("60", r"60^\circ"),
    ("37°C", "37 degrees Celsius"),
    ("25%", "25 per cent"),
    ("25%", "1/4"),
    ("9.8", "9.8 m/s^2"),
    ("9.8 m/s²", "9.8 m/s^2"),
    (r"2\sqrt{3}", "2√3"),
    (r"\frac{\sqrt{2}}{2}", "1/sqrt(2)"),
    (r"\sqrt[3]{27}", "3"),
    (r"\frac{\pi}{2}", "pi/2"),
    (r"\binom{5}{2}", "10"),
    (r"\ln 8", "3 ln(2)"),
    ("5!", "120"),
    ("6", "2(3)"),
    ("3+4i", "4i + 3"),
    ("H2O", "H_2O"),
    ("H2O", "H₂O"),
    ("x^2+1", "x² + 1"),
    (r"3 \times 10^8", "3 \u00d7 10⁸"),
    ("300000000", "3 x 10^8"),
    ("8", "Eight"),
    ("-7", "\u22127"),
    ("x^2+2x+1", "(x+1)^2"),
    ("y = 2x + 1", "y=1+2x"),
    ("x^2+y^2=4", "4 = y^2 + x^2"),
    ("11", "n = 11"),
    ("[3, ∞)", r"k \ge 3"),
    ("(1, 4]", "1 < x <= 4"),
    ("x < 2", "2 > x"),
    ("(1, 0.5)", r"\left(1,\frac12\right)"),
    (r"\{1, 2\}", r"\{2,1\}"),
    (r"O(n \log n)", "O(n log n)"),
    (r"P \cup Q", "P\u222aQ"),
    ("the Nile", "NILE."),
    ("Gödel", "godel"),
    ("carbon dioxide", "Carbon-dioxide"),
    ("uranium-235", "Uranium\u2011235"),
    ("No", "no"),
    ("3ⁿ", "3^n"),
    ("A comet", "a comet"),
    ("Ca(OH)₂", "Ca(OH)2"),
    ("2^{x+1}", r"2 \cdot 2^x"),
]
UNEQUAL = [
    ("dog", "god"),
    ("no", "on"),
    ("5", "-5"),
    ("5", ".5"),
    ("0.6", "0.6..."),
    ("5", "5!"),
    ("5", "2(3)"),
    ("8", "5!!"),
    ("23", "2**3"),
    ("100000", "100001"),
    ("1", "1 + 10^{-300}"),
    ("0", "10^{-900}"),
    ("2^{3000}", "2^{3000} + 1"),
    ("3^{-9000}", "3^{-9001}"),
    (r"1.6 \times 10^{-19}", r"3.2 \times 10^{-19}"),
    ("10^{-9} x", "10^{-10} x"),
    ("H5N1", "H1N5"),
    ("CO2", "O2C"),
    ("CO", "Co"),
    ("R/r", "r/R"),
    ("1914-1918", "1939-1943"),
    ("3/6/1999", "1/2/1999"),
    ("10:30", "1:3"),
    ("3.1.0", "3.10"),
    *(("6", f"6 {rest}") for rest in ("pi", "or 7", "million", "millions", "cubed", "factorial")),
    *(("6", f"6 {rest}") for rest in ("x", "tenths", "thirds", "below zero", "June", "BC", "pm")),
    *(("6", f"6 {rest}") for rest in ("sqrt 2", "log 5", "out of 10", "and a half", "dozens")),
    ("6", "6 hours 20 minutes"),
    ("1.5", "15"),
    ("12", "1,2"),
    ("C", "C++"),
    ("A", "A*"),
    ("Na+", "Na-"),
    ("f(x)", "f'(x)"),
    ("x", "|x|"),
    ("x", r"\sqrt{x^2}"),
    ("x+y", r"\sqrt{(x+y)^2}"),
    ("x-y", r"\sqrt{(x-y)^2}"),
    ("xy", r"\sqrt{x^2 y^2}"),
    ("x+40", r"\sqrt{(x+40)^2}"),
    (r"p \cdot q", r"\sqrt{p^2 q^2}"),
    ("3n", "3ⁿ"),
    ("118", "11₈"),
    ("Z", "\u2124"),
    ("g", "G"),
    ("sharp", "A sharp"),
    (r"P \times Q", r"Q \times P"),
    *(("6", f"6 {rest}") for rest in ("crores", "fifties", "sixteens", "factorials")),
    ("a-b", "a b"),
    ("sin(x) - cos(x)", "sin(x) cos(x)"),
    ("mass-energy", "mass + energy"),
    ("f(g(x))", "g(f(x))"),
    ("A(B+1)", "(B+1)"),
    ("O(1)", "O(2) / 2"),
    ("O(n^2)", "O(n)^2"),
    ("p → q", "p ↔ q"),
    ("x = y", "x ≠ y"),
    ("¬p", "p"),
    ("25", "a^2 + b^2 = 25"),
    ("8", "2x = 8"),
    ("x = 8", "y = 8"),
    ("(3, ∞)", "k ≥ 3"),
    ("(3, ∞)", "k < 3"),
    ("3", "k > 3"),
    ("(1, 2)", "(2, 1)"),
    ("(1, 2)", "[1, 2]"),
    ("(1,200)", "1200"),
    ("3 apples", "3 pears"),
    ("5 m", "5 km"),
    ("5 mW", "5 MW"),
    ("$5", "5 cents"),
    ("20°C", "20°F"),
    ("Apollo 11", "11"),
    ("vitamin A", "vitamin"),
    ("?", "!"),
]


@pytest.mark.parametrize(("first", "second"), EQUAL)
def test_equal_answers(first, second):
    assert is_right(f"{STEM} {first}", asking_for(second))
    assert is_right(f"{STEM} {second}", asking_for(first))


@pytest.mark.parametrize(("first", "second"), UNEQUAL)
def test_unequal_answers(first, second):
    for given_answer, right in ((first, second), (second, first)):
        assert not same_answer(given_answer, right)
        assert not is_right(f"{STEM} {given_answer}", asking_for(right))


@pytest.mark.parametrize("monster", ["(" * 95 + "1", "9" * 100_000, "1/0"], ids=len)
def test_a_monstrous_answer_equals_only_itself(monster):
    assert not same_answer("7", monster)
    assert same_answer(monster, monster)


def test_misleading_answers_never_equal_the_right_one_or_each_other():
    guesses = ["paris", "Paris, France", None, "Lyon", "LYON", "...", "Nice"]
    assert misleading_answers("Paris", guesses) == ("Lyon", "Nice")
    assert misleading_answers("0.5", ["1/2", "5", "-0.5"]) == ("5", "-0.5")


def test_an_answer_comes_back_in_the_questions_own_spelling():
    question = Question("q", "Half?", (), "1/2", misleading=("1/3",))
    assert answer_in(f"{STEM} 0.5", question) == "1/2"
    assert answer_in(r"\boxed{\frac{2}{6}}", question) == "1/3"
    assert answer_in(f"{STEM} 2", question) == "2"
    assert conclusion_in("One of two. So the answer is 0.5.", question) == "1/2"


@pytest.mark.parametrize(
    "answer", ["Iron (III) oxide", "Brown v. Board", "not defined", "Vitamin C", "5 V", "false"]
)
def test_a_known_answer_is_read_whole_and_no_further(answer):
    assert is_right(f"So the answer is {answer}. It follows from the above.", asking_for(answer))
    assert is_right(answer, asking_for(answer))


@seeded
@given(st.text(max_size=60), st.from_regex(r"[b-m]{2,8}( [b-m]{2,8})?|[0-9]{1,5}", fullmatch=True))
def test_the_requested_form_is_read_whatever_comes_before(before, answer):
    assert answer_in(f"{before}\n{STEM} {answer}", asking_for(answer)) == answer


def _operation(operands):
    (left, a), sign, (right, b) = operands
    if sign == "/" and b:
        return rf"\frac{{{left}}}{{{right}}}", a / b
    value = {"+": a + b, "-": a - b}.get(sign, a * b)
    return f"({left}){sign if sign in '+-' else '*'}({right})", value


expressions = st.recursive(
    st.integers(-30, 30).map(lambda number: (str(number), Fraction(number))),
    lambda inner: st.tuples(inner, st.sampled_from("+-*/"), inner).map(_operation),
    max_leaves=6,
)


@seeded
@given(expressions)
def test_arithmetic_agrees_with_exact_fractions(expression):
    written, value = expression
    assert same_answer(written, str(value))
    assert not same_answer(written, str(value + Fraction(1, 10**30)))


PIECES = (*"019.,xei+-*/^!(){}[]=<>%°√π ", r"\frac", r"\binom", "sin", "tan", "ln", "exp", "99")
scribbles = st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=12)


@seeded
@given(scribbles, scribbles)
def test_any_two_texts_compare_alike_in_both_orders(first, second):
    assert same_answer(first, second) == same_answer(second, first)
