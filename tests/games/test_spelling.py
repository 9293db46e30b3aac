"""A pair is an AND or an OR, whichever needs less of its single players."""

import pytest

from conceptlens.games.choice.selection import Term
from conceptlens.games.choice.spelling import respelt
from conceptlens.games.exact.table import Table, tabulate_terms

A = Term(0b01)
B = Term(0b10)
AND = Term(0b11)
OR = Term(0b11, is_or=True)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        pytest.param({A: 8, B: 8, AND: -7}, OR, id="7(a OR b) + a + b"),
        pytest.param({A: 1, B: 1, OR: 7}, OR, id="the same, already an OR"),
        pytest.param({A: 1, B: 3, AND: -3}, OR, id="3(a OR b) - 2a needs no b"),
        pytest.param({A: 2, B: 2, OR: -2}, AND, id="2(a AND b) needs neither"),
        pytest.param({A: 3, B: 3, AND: -1}, AND, id="a slight fall changes nothing"),
    ],
)
def test_a_pair_takes_the_shorter_spelling(weights, expected):
    table = Table(tabulate_terms(weights.items(), 3), noise=0)
    assert respelt(table.free_fit(list(weights)), table.floor) == [A, B, expected]
