"""A `state_dict` that commit db502f8 saved goes on with the rows that came next then."""

import pytest

from tests.release import cases_db502f8 as released


@pytest.mark.parametrize("name", released.pinned("states"))
def test_a_released_state_resumes(name):
    loader, then = released.loaders()[name], released.pinned("states")[name]
    loader.load_state_dict(then["state"])
    assert released.next_keys(loader, 3) == then["keys"]
