"""Columns and fields such as `is_test`, which tell a row's split by true or false."""

import re

from beam_jobs.formats.tables import fold
from beam_jobs.sources.split_names import DEFAULT, WORDS

TRUE = "true", "t", "1", "1.0", "yes", "y"
FALSE = "false", "f", "0", "0.0", "no", "n"

_NAME = re.compile(rf"(?:.*\.)?is[-_ ]?({'|'.join(WORDS)})(?:[-_ ]?(?:set|split|image|img))?")


def meanings(name: str) -> dict[str, str]:
    """The split that each value of the column `name` stands for. Empty if it is not named like a flag.

    >>> meanings("is_valid")["true"], meanings("is_train")["0"], meanings("is_red")
    ('validation', 'test', {})
    """
    match = _NAME.fullmatch(fold(name))
    if not match:
        return {}
    split = WORDS[match[1]]
    return dict.fromkeys(TRUE, split) | dict.fromkeys(FALSE, "test" if split == DEFAULT else DEFAULT)


def held_out(name: str) -> list[str]:
    """The values of the flag `name` that keep a row out of training."""
    return [value for value, split in meanings(name).items() if split != DEFAULT]


def names_evaluation(name: str) -> bool:
    """Whether it is a flag such as `is_test`, and not one such as `is_train`."""
    return TRUE[0] in held_out(name)


def may_mean_sound(name: str) -> bool:
    """Whether it is `is_valid`. Where that is true throughout, it says that the rows passed a check."""
    return fold(name).endswith("valid")
