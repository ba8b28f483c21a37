"""Which training rows keep their true label. The teacher skips exactly these."""

import numpy as np

from beam_jobs.recipe import Recipe
from transforms.labels import NO_LABEL


def without_a_list(recipe: Recipe) -> bool:
    """Whether rows that no `labelled` list names count as labelled: only when `unlabelled` brings the others."""
    return bool(recipe.unlabelled and not recipe.labelled)


def has_usable_label(rows: np.ndarray) -> np.ndarray:
    """For pointers whose `is_labelled` is set."""
    return rows["is_labelled"] & (rows["label"] != NO_LABEL)
