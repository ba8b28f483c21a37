import numpy as np
import pytest

from prebatch import ops
from prebatch.errors import UsageError


def online(*columns):
    shapes = dict.fromkeys(("tokens", "segment_ids", *columns), (12,))
    return ops.online(
        "next_token_targets", dialect="s4l", training=True, roles={}, shapes=shapes, whole_image=False, attributes={}
    )


def rows():
    rng = np.random.default_rng(0)
    segments = np.cumsum(rng.random((40, 12)) < 0.3, axis=1)
    segments = (segments - segments[:, :1] + 1) * (np.arange(12) < rng.integers(0, 16, (40, 1)))
    tokens = rng.integers(1, 65_536, (40, 12)) * (segments > 0)
    return {
        "tokens": tokens.astype("u2"),
        "segment_ids": segments.astype("u1"),
        "loss_mask": rng.random((40, 12)) < 0.5,
    }


@pytest.mark.parametrize("is_chat", [False, True])
def test_positions_restart_and_no_target_crosses_an_end(is_chat):
    batch = {name: values for name, values in rows().items() if is_chat or name != "loss_mask"}
    result = online()(batch)
    for row, place in np.ndindex(40, 12):
        ids = batch["segment_ids"][row].tolist()
        goes_on = ids[place] > 0 and ids[place + 1 : place + 2] == [ids[place]]
        assert result["positions"][row, place] == (place - ids.index(ids[place]) if ids[place] else 0)
        assert result["targets"][row, place] == (batch["tokens"][row, place + 1] if goes_on else 0)
        assert result["target_mask"][row, place] == (goes_on and (not is_chat or batch["loss_mask"][row, place + 1]))
    assert {result[name].dtype.name for name in ("tokens", "segment_ids", "positions", "targets")} == {"int32"}


@pytest.mark.slow
def test_jax_gives_the_same():
    import jax

    batch = {name: values.reshape(4, 10, 12) for name, values in rows().items()}
    expected, found = online()(batch), jax.jit(online().device)(batch)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


def test_a_loss_mask_cannot_be_left_out_by_accident():
    batch = rows()
    del batch["loss_mask"]
    with pytest.raises(UsageError, match="lacks loss_mask"):
        online("loss_mask")(batch)
