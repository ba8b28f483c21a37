import numpy as np
import pyarrow as pa
import pytest

from beam_jobs.copies import clustering, entries, passes
from beam_jobs.copies.clustering import Clustering
from beam_jobs.copies.entries import CANDIDATES, MATCHES, Keyed
from beam_jobs.copies.likeness import Likeness
from prebatch.execute.threaded import Threads
from prebatch.writer import joins, merge, pieces, pointers, runs
from prebatch.writer.staging import Staging
from transforms.signatures import TEXT

LIKENESS = Likeness(0.75, 0)


def changed(rng, signature, count):
    copy = signature.copy()
    start = rng.integers(1, 113 - count)
    copy[start : start + count] = rng.integers(256, size=count)
    return copy


def fresh(rng):
    return np.append(TEXT, rng.integers(256, size=112)).astype(np.uint8)


def matched(folder, rows, drops_leaks=True, at_once=50):
    """`rows` are (split, key, is_new, signature). Gives pairs of their numbers: a row and its keeper."""

    def sent():
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once]
            names = pointers.hashed([f"{split} {key}" for split, key, _, _ in some], 0, entries.ROW)
            names["check"] = start + np.arange(len(some))
            made = entries.candidates_of(names, [row[3] for row in some], "", False)
            made["split"] = [entries.code_of(row[0]) for row in some]
            made["is_training"], made["is_new"] = [row[0] != "test" for row in some], [row[2] for row in some]
            yield CANDIDATES, Keyed(made, pa.array([row[1] for row in some]))

    staging = Staging(str(folder))
    staged = Threads().run(Clustering(staging, LIKENESS, drops_leaks).steps(1 << 20), passes.written(staging, sent()))
    matches = [runs.read(staging, runs.Section.of(run, 0, run.entries)) for run in staged.runs.get(MATCHES, ())]
    return {pair for some in matches for pair in some[["check", "other_check"]].tolist()}


def staying_by_definition(rows, drops_leaks):
    def is_near(ours, theirs):
        agree = ours[1:] == theirs[1:]
        return agree.mean() >= 0.75 and agree.reshape(14, 8).all(axis=1).any()

    stay, leaks = [], set()
    for number in sorted(range(len(rows)), key=lambda number: (rows[number][0] != "test", *rows[number][2:0:-1])):
        split, _, is_new, signature = rows[number]
        near = [rows[other] for other in stay if is_near(signature, rows[other][3])]
        is_leak = split != "test" and any(other[0] == "test" and (is_new or other[2]) for other in near)
        if not (is_new and any(other[0] == split for other in near)) and not (is_leak and drops_leaks):
            stay.append(number)
            leaks |= {number} if is_leak else set()
    return set(stay), leaks


@pytest.mark.parametrize("seed", range(4))
def test_each_row_stays_unless_it_is_near_to_one_that_stays(tmp_path, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(joins, "BUCKET_ENTRIES", 1500)
        monkeypatch.setattr(pieces, "PIECE_ENTRIES", 200)
        monkeypatch.setattr(clustering, "BLOCK_ROWS", 7)
        monkeypatch.setattr(merge, "LOCAL_RANGE_BYTES", 1 << 30)
    rng, drops_leaks, rows = np.random.default_rng(seed), seed < 2, []
    for number in range(300):
        signature = (
            changed(rng, rows[rng.integers(number)][3], rng.choice([0, 5, 20, 27])) if number > 60 else fresh(rng)
        )
        split = rng.choice(["train", "more", "test"], p=[0.8, 0.1, 0.1])
        rows.append((split, f"{'aéZ'[rng.integers(3)]}{number}", bool(rng.random() > 0.1), signature))
    frame = fresh(rng)
    for number in range(80):  # A chain in the order of its keys.
        rows.append(("train", f"frame {number:02d}", True, frame := changed(rng, frame, 17)))

    pairs = matched(tmp_path, rows, drops_leaks)

    stay, leaks = staying_by_definition(rows, drops_leaks)
    dropped = {row for row, keeper in pairs if drops_leaks or rows[row][0] == rows[keeper][0]}
    assert set(range(len(rows))) - dropped == stay
    assert {row for row, _ in pairs} - dropped == leaks
    assert all(keeper in stay or (rows[row][3] == rows[keeper][3]).all() for row, keeper in pairs)


def test_a_flood_of_copies_leaves_the_least_key_and_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(joins, "BUCKET_ENTRIES", 4000)
    monkeypatch.setattr(pieces, "PIECE_ENTRIES", 1000)
    monkeypatch.setattr(merge, "LEVELS", 0)
    held, read_range = [], runs.read_range
    monkeypatch.setattr(runs, "read_range", lambda *given: held.append(len(read := read_range(*given))) or read)
    rng = np.random.default_rng(0)
    text = fresh(rng)
    rows = [("train", f"{number:05d}", True, changed(rng, text, 4 * (number % 8 == 1))) for number in range(12_000)]

    pairs = matched(tmp_path, rows[::-1], at_once=500)

    assert {row for row, _ in pairs} == set(range(11_999))
    assert max(held) < 10_000
