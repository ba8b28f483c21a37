import bisect
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tokenizing
from transforms import packing
from transforms.tokenising import Tokenizer


@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=60), st.integers(2, 40), st.sampled_from(list(packing.METHODS))
)
def test_every_token_gets_one_place(lengths, width, method):
    edges, order, rows = packing.METHODS[method](np.array(lengths), width)
    sizes, ends = np.diff(edges), np.cumsum([0, *lengths]).tolist()
    assert sorted(order.tolist()) == list(range(len(sizes)))
    assert (rows[0], rows[-1], edges[0], edges[-1]) == (0, len(order), 0, sum(lengths))
    assert sizes.min() > 0
    assert set(ends) <= set(edges.tolist())
    filled = [sizes[order[start:stop]].sum() for start, stop in itertools.pairwise(rows)]
    assert 0 < min(filled) <= max(filled) <= width
    if method == "concatenate":
        assert set(filled[:-1]) <= {width}
    else:
        assert len(sizes) == sum(-(-length // width) for length in lengths)


def rows_by_falling_length(sizes, width):
    """The textbook's best fit."""
    gaps = []
    for size in sorted(sizes, reverse=True):
        at = bisect.bisect_left(gaps, size)
        bisect.insort(gaps, (gaps.pop(at) if at < len(gaps) else width) - size)
    return len(gaps)


@pytest.mark.parametrize(
    ("draw", "width", "least"),
    [
        (lambda rng: rng.integers(100, 200, 8000), 2048, 0.995),
        (lambda rng: rng.integers(3, 40, 8000), 128, 0.995),
        (lambda rng: rng.integers(20, 26, 8000), 256, 0.965),
        (lambda rng: rng.lognormal(6.3, 1, 8000).astype(int) + 1, 2048, 0.99),
        (lambda rng: rng.integers(1, 1024, 8000), 1024, 0.98),
        (lambda rng: rng.integers(200, 600, 8000), 1024, 0.96),
    ],
)
def test_fill(draw, width, least):
    lengths = draw(np.random.default_rng(0))
    edges, _, rows = packing.best_fit(lengths, width)
    assert lengths.sum() / (width * (len(rows) - 1)) >= least
    assert len(rows) - 1 <= 1.005 * rows_by_falling_length(np.diff(edges).tolist(), width)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "dtype"), [(256, "uint8"), (257, "uint16"), (65_536, "uint16"), (65_537, "uint32")])
def test_the_narrowest_type_holds_the_last_token(size, dtype):
    model = {"type": "WordLevel", "vocab": {f"w{n}": n for n in range(size)}, "unk_token": "w0"}
    text = tokenizing.described(model, {}, pre_tokenizer={"type": "WhitespaceSplit"})
    for words in (1, 100):
        tokens, lengths = Tokenizer(text.encode(), "").documents([f"w{size - 1} " * words, " "], None, 1)
        assert (tokens.dtype, tokens.tolist(), lengths.tolist()) == (dtype, [size - 1] * words + [1], [words + 1, 0])


def test_a_special_token_that_the_model_itself_knows_stays_text():
    vocabulary = [["<unk>", 0], ["</s>", 0], ["a", -1], ["/", -5], ["s", -5], [">", -5]]
    text = tokenizing.described({"type": "Unigram", "unk_id": 0, "vocab": vocabulary}, {"<unk>": 0, "</s>": 1})
    tokens, lengths = Tokenizer(text.encode(), "").documents(["a", "</s>a</s>", "?"], None, 1)
    assert (tokens.tolist(), lengths.tolist()) == ([2, 1, 0, 3, 4, 5, 2, 0, 3, 4, 5, 1, 0, 1], [2, 10, 2])
