"""The text kernel gives the bits of the Arrow code, which tests/ops checks against seq_flow_lite's rules."""

import random

import numpy as np
import pyarrow as pa
import pytest

from prebatch.ops import text_compiled
from prebatch.ops.text_features import TextFeatures
from tests.ops.test_ops import assert_equal_batches, indexed, run

ALPHABETS = ["abcDE", "ab'.,A\0\x1c", "aéÉßİȺKΣ\xa0\x85\ufeff", "a😀𐐀語\U0010ffff"]


def texts_of(rng, count):
    def text():
        letters = rng.choice(ALPHABETS) + rng.choice(["", *ALPHABETS])
        letters = letters * rng.choice([1, 1, 6]) + rng.choice([" ", "  ", " \t\n\v\f\r"])
        return "".join(rng.choices(letters, k=rng.choice([0, 1, 5, 63, 64, 65, 128, rng.randrange(400)])))

    return np.array([text() for _ in range(count)], object)


def features_of(rng):
    return TextFeatures(
        bytes=rng.random() < 0.8,
        projection=True,
        random_window=rng.random() < 0.8,
        max_seq_len=rng.choice([3, 4, 17, 128]),
        gbst_max_token_len=rng.choice([None, 1, 7, 500]),
        add_bos_tag=rng.random() < 0.5,
        add_eos_tag=rng.random() < 0.5,
        split_on_space=rng.random() < 0.7,
        token_separators=rng.choice(["", "", ".,'", " Ab\t"]),
        vocabulary=rng.choice(["", "", "abé'😀", "a d\U0010ffff"]),
        distortion_probability=rng.choice([0, 0.25, 1]),
    )


def assert_same(kernels, features, texts, seeds=None):
    expected = features.columns(pa.array(texts, pa.string()), seeds)
    assert_equal_batches(text_compiled.columns(kernels, features, texts, seeds), expected)


@pytest.mark.slow
def test_random_texts_and_settings(kernels):
    for seed in range(150):
        rng = random.Random(seed)
        seeds = np.random.default_rng(seed).integers(0, 2**64, 20, np.uint64) if seed % 5 else None
        assert_same(kernels, features_of(rng), texts_of(rng, 20), seeds)


@pytest.mark.slow
def test_every_character_has_arrows_lower_case(kernels):
    everything = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000)]))
    texts = np.array([everything[at : at + 1000] for at in range(0, len(everything), 1000)], object)
    assert_same(kernels, TextFeatures(bytes=False, projection=True), texts)


@pytest.mark.parametrize("text", ["." * 5000, "Ⱥ" * 5000, "😀" * 5000, "a " * 5000])
def test_texts_that_grow_the_most(kernels, text):
    features = TextFeatures(projection=True, max_seq_len=9000, token_separators=".", distortion_probability=1)
    assert_same(kernels, features, np.array([text] * 6, object), np.arange(6, dtype=np.uint64))


def test_missing_texts_and_bytes_are_taken_as_without_the_kernel(each_way):
    batch = indexed(text=np.array([None, b"ab", "c"], object))
    result = run("text_features", batch, attributes={"text_features": {"max_seq_len": 2}})
    assert result["token_ids"].tolist() == [[0, 0], [100, 101], [102, 0]]


def test_the_kernel_refuses_arrays_of_other_sizes(kernels):
    def call(seeds=2, words=4, ids=8, lengths=2, codes=32, counts=2):
        outputs = [np.zeros(size, np.int32) for size in (ids, lengths, codes, counts)]
        settings = (words, 4, True, True, True, True, False, 0.5)
        return kernels.text_features(("a b", "c"), np.zeros(seeds, np.uint64), settings, b"", b"", outputs)

    assert call()
    wrong = {"seeds": [1], "words": [-1, 2, 5, 2**62], "ids": [7], "lengths": [0, 1], "codes": [31], "counts": [0, 3]}
    for name, sizes in wrong.items():
        for size in sizes:
            with pytest.raises(ValueError, match="size"):
                call(**{name: size})
