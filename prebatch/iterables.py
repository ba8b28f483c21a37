"""What `itertools` lacks in Python 3.11."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(items: Iterable[T], count: int) -> Iterator[list[T]]:
    """Lists of `count` items. The last may be shorter."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, count)):
        yield batch
