import pytest

from conceptlens.edits.kinds.swap import WordSwap


@pytest.mark.parametrize(
    ("swap", "text", "swapped"),
    [
        (["he", "she"], "He said the 🇫🇷 hen.he's", "She said the 🇫🇷 hen.she's"),
        (["New York", "Rome"], "anti-New York New Yorkers", "anti-Rome New Yorkers"),
        (["3", "4"], "3 of 3.5", "4 of 3.5"),
        (["法国", "伊拉克"], "我喜欢法国的电影", "我喜欢伊拉克的电影"),
    ],
)
def test_whole_words_are_swapped(swap, text, swapped):
    assert WordSwap(swap)([text]) == [[text], [swapped]]
