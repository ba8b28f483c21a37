"""One module for each library that is measured. All but prebatch and TensorFlow run in the peers' own environment.

A reader's module offers:

    PACKAGES                        what to give the versions of
    FORMAT                          how it is stored and read, in a sentence
    SETTINGS                        keyword arguments of `batches`; each is tried, and the cheapest is measured
    write(rows, folder, photos)     stores a structured array; may return the rows that will come back, if others
    batches(folder, dtype, ...)     endless epochs of shuffled batches, each a mapping of column to NumPy array

A builder's module is a program that takes a training tar and an output folder.
"""

import os

BATCH = 128
CORES = len(os.sched_getaffinity(0))
