"""Views, weights, schedules and buckets reach PyTorch as the reader gives them."""

import itertools

import numpy as np
import pytest
import torch

import prebatch.torch as adapter
from tests.feed_data import SAMPLED_OPS, SAMPLED_SIZES, sampled_mix


@pytest.mark.filterwarnings("ignore:This host reads about", "ignore:This DataLoader will create")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_gives_the_readers_batches(tmp_path, workers):
    mixed = sampled_mix(tmp_path)
    loader = adapter.train(mixed, SAMPLED_SIZES, ops=SAMPLED_OPS)
    augment, expected = mixed.online(SAMPLED_OPS, training=True), mixed.train(SAMPLED_SIZES)
    for batch in itertools.islice(torch.utils.data.DataLoader(loader, batch_size=None, num_workers=workers), 8):
        for name, values in augment(next(expected)).items():
            np.testing.assert_array_equal(batch[name], values)
