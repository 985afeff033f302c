"""Final answers as data sets and models write them."""

import random

import pytest

from swiftrl.rewards import orms
from swiftrl.rewards.plugins import load_plugins
from tests.conftest import ROOT

# A solution, answers that equal it, and answers that do not.
CASES = [
    (r"2\sqrt{3}", [r"2\sqrt{3}", r"\sqrt{12}", "2√3", "2*sqrt(3)", r"$2\sqrt3$"], ["2", "3", r"\sqrt{3}"]),
    (r"\frac{\pi}{2}", [r"\frac{\pi}{2}", r"\pi/2", "π/2", r"\dfrac{\pi}{2}"], ["2", r"\pi", "1/2"]),
    ("(3, 4)", ["(3, 4)", "(3,4)", r"\left(3, 4\right)"], ["4", "3", "(4, 3)"]),
    ("10^{3}", ["1000", "10^3", "1,000", "1{,}000", "1e3"], ["10", "3"]),
    ("[1, 2)", ["[1,2)"], ["(1, 2)", "[1, 2]", "2"]),
    (r"(-\infty, 0] \cup (1, \infty)", [r"(-\infty,0]\cup(1,\infty)"], [r"(-\infty, 0]", "0"]),
    (r"\{1, 2\}", [r"\{2, 1\}", "1, 2"], ["1", "2"]),
    ("B", ["B", "(B)", r"\text{B}", r"\textbf{(B)}", "b", "B.", "B) 42"], ["A", "A) B", "42", "A or B"]),
    ("E", ["E", "(E)"], ["I", "2.718"]),
    ("yes", ["Yes", r"\text{yes}"], ["no", "sey", "1"]),
    (r"\text{east}", ["East"], ["seat", "west"]),
    ("5 cm", ["5", r"5\text{ cm}", "5 centimeters", "5cm", r"5\,\mathrm{cm}"], ["5 km", "5 m", "50 cm"]),
    (r"4\pi \text{ cm}^2", [r"4\pi", r"4\pi cm^2"], ["4", r"4\pi \text{ m}^2"]),
    ("12 square units", ["12"], ["144"]),
    ("50%", [r"50\%", "50%", "50 percent", "0.5", "50"], ["5%", "51%"]),
    (r"\$18.50", ["18.5", "$18.50", "18.5 dollars"], ["18", "50"]),
    (r"90^\circ", ["90", "90°", "90 degrees"], ["9", "0"]),
    ("x^2 + 1", ["1 + x^2", "x**2 + 1"], ["1", "2", "x^2"]),
    ("2x", ["x + x"], ["2"]),
    ("ab + cd", ["cd + ab"], ["ab"]),
    ("x = 3", ["3", "x=3"], ["4"]),
    ("3 + 4i", ["4i + 3"], ["3", "4"]),
    ("1/2", ["0.5", r"\frac12"], ["1", "2"]),
    (-7, ["-7", "\u22127", "-7.0"], ["7"]),
    (1e-05, ["0.00001", "10^{-5}"], ["1", "-5"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\begin{pmatrix}1\\2\end{pmatrix}"], ["1", "2"]),
    ("She has 3 + 4 = 7 and sells 2.\n#### 5", ["5"], ["7", "2"]),
    (r"We get $x = 4$, so it is $\boxed{\frac{1}{4}}$.", ["0.25"], ["4"]),
    ("The answer is 42.", ["42"], ["4"]),
]


@pytest.mark.parametrize(("solution", "right", "wrong"), CASES, ids=[str(case[0]) for case in CASES])
def test_equal_answers_score_one_and_others_zero(solution, right, wrong):
    answers, expected = right + wrong, [1] * len(right) + [0] * len(wrong)
    boxed = [rf"Of 7 ways, we get \boxed{{{answer}}}." for answer in answers]
    tagged = [f"<think>7</think><answer>{answer}</answer>" for answer in answers]
    for name, completions in (("accuracy", boxed), ("accuracy", tagged), ("math", boxed)):
        scores = orms[name]()(completions, [solution] * len(answers))
        assert dict(zip(answers, scores, strict=True)) == dict(zip(answers, expected, strict=True))


@pytest.mark.parametrize("solution", ["", "  ", float("nan"), r"\frac{", "see the figure in the book", "???"])
def test_a_solution_that_cannot_be_read_is_not_scored(solution):
    assert orms["accuracy"]()([r"\boxed{3}", ""], [solution] * 2) == [None, None]


def test_a_list_of_boxes_is_one_answer_and_a_later_box_replaces_an_earlier():
    completions = [r"$\boxed{1}$ and $\boxed{2}$", r"\boxed{1}, no: \boxed{2}", r"The answer is $2$.", r"\boxed{2"]
    assert orms["accuracy"]()(completions, ["2"] * 4) == [0, 1, 1, 0]
    assert orms["accuracy"]()(completions, ["1, 2"] * 4) == [1, 0, 0, 0]


def test_an_expression_equals_itself_and_no_number_in_it():
    rng = random.Random(0)
    forms = [r"A\sqrt{B}", r"\frac{A}{B}", "(A, B)", "[A, B)", "A^{B}", r"A\pi + B", "Ax - B", r"\frac{\sqrt{A}}{B}"]
    for form in forms * 3:
        first, second = map(str, rng.sample([2, 3, 5, 7, 11], 2))
        solution = form.replace("A", first).replace("B", second)
        completions = [rf"\boxed{{{answer}}}" for answer in (solution, first, second)]
        assert orms["accuracy"]()(completions, [solution] * 3) == [1, 0, 0], solution


def test_the_gsm8k_plugin_reads_gsm8ks_own_column_and_whole_answers():
    load_plugins([str(ROOT / "plugins" / "gsm8k.py")])
    completions = [
        "#### 2",
        r"\boxed{\text{2 eggs}}",
        r"\boxed{2\sqrt{3}}",
        "#### 2/3",
        "#### 2 eggs.\nThanks, 3 times",
    ]
    assert orms["gsm8k_accuracy"]()(completions, answer=["1 + 1 = <<1+1=2>>2\n#### 2"] * 5) == [1, 1, 0, 0, 1]
