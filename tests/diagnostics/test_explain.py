"""`explain`."""

import pytest
from numpy.testing import assert_allclose

import adam_optax as ao


def test_explain_gives_the_worked_example():
    table = ao.explain([2, -2], start=5, learning_rate=0.1, b1=0.5, b2=0.5, eps=0)
    expected = dict(t=[1, 2], g=[2, -2], m=[1, -0.5], v=[2, 3], m_divisor=[0.5, 0.75], v_divisor=[0.5, 0.75])
    expected |= dict(m_hat=[2, -2 / 3], v_hat=[4, 4], move=[0.1, -1 / 30])
    expected |= dict(move_uncorrected=[0.1 / 2**0.5, -0.05 / 3**0.5], theta=[4.9, 74 / 15])
    assert list(table) == list(expected)
    assert_allclose(list(table.values()), list(expected.values()), 2e-7)
    assert table._repr_html_().count("<tr>") == 3


@pytest.mark.parametrize("grads", [[], [[1.0]], 1.0, [1j]])
def test_explain_takes_one_number_a_step(grads):
    with pytest.raises(ValueError, match="^grads must"):
        ao.explain(grads)
