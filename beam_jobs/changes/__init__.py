"""The commands that change a dataset in place. docs/building/changing.md describes them.

Each one edits a `Record` of the stored rows. `compose` then derives the splits that readers see from that record.
"""
