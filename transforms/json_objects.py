"""JSON objects that give one key two values, of which a parser would keep only the last."""

from typing import Any


class RepeatedKeyError(ValueError):
    pass


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises `RepeatedKeyError` where a value would be lost.

    >>> without_repeats([("a", 1), ("b", 2), ("a", 1)])
    {'a': 1, 'b': 2}
    """
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise RepeatedKeyError(f"one object gives the key {key!r:.80} two values")
    return fields
