"""One module for each library that is measured. Most run in the peers' own environment.

A reader's module offers:

    PACKAGES                        what to give the versions of
    FORMAT                          how it is stored and read, in a sentence
    SETTINGS                        keyword arguments of `batches`; each is tried, and the cheapest is measured
    write(rows, folder, photos)     stores a structured array; may return the rows that will come back, if others
    write_for_training(...)         the same, where the training loop needs another format
    batches(folder, dtype, pixels)  endless epochs of shuffled batches, each a mapping of column to NumPy array

`pixels` is None to read alone. For the training loop it is the type of the cropped, resized and flipped images:
"uint8", or "float32" from -1 to 1.

A builder's module is a program that takes a training tar and an output folder.
"""

import os
from collections.abc import Iterator

import numpy as np

Batches = Iterator[dict[str, np.ndarray]]

BATCH = 128
SIDE = 224  # Of an image that the training loop delivers.
CORES = len(os.sched_getaffinity(0))
