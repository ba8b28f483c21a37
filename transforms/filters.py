"""Built-in tests of whether to keep an example."""

from prebatch.errors import UsageError
from prebatch.writer.rows import Example


def has_empty_mask(example: Example) -> bool:
    """ISA's rule: fewer than two distinct ids. A frame that one object fills is empty too."""
    if "segmentations" not in example:
        raise UsageError(f"drop_empty_masks needs a `segmentations` column; there are {', '.join(example)}.")
    mask = example["segmentations"]
    return not mask.size or bool(mask.min() == mask.max())
