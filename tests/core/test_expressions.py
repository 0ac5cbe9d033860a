import numpy as np

import kernport as kp

X, Y = kp.Expression.input(0), kp.Expression.input(1)


def test_equal_formulas_are_one_object():
    assert X * 2 + Y is X * 2.0 + Y
    assert X * 0.0 is not X * -0.0


def test_shared_terms_are_computed_once_however_deep():
    formula = X
    for _ in range(2000):
        formula = (formula + formula) / 2
    assert kp.elementwise(formula, np.float64([3])) == 3


def test_a_formula_prints_as_its_steps():
    assert repr(1 - X * Y) == "Expression(t0 = multiply(x0, x1); t1 = subtract(1.0, t0))"
