"""Self-training on MNIST: three rounds of train, label, and train again, on one dataset that is written once.

    python examples/self_training.py --mnist FOLDER --output self-training

FOLDER holds t10k-images-idx3-ubyte.gz and t10k-labels-idx1-ubyte.gz. Of those 10,000 digits, 2,000 are held out for
testing and 300 keep their label. All other training labels are model-labelled. It needs scikit-learn.
"""

import argparse
import gzip
import os
import pathlib

import numpy as np
from sklearn.svm import SVC

import prebatch
from beam_jobs.changes.labelling import label
from prebatch.report.summary import size_text

TEST_DIGITS = 2_000
THRESHOLDS = 0.9, 0.8, 0.7  # One for each round: a better teacher is trusted further.


def features(batch):
    """Blurred over 3 x 3 pixels and halved, so that a stroke that has moved a little still looks alike."""
    padded = np.pad(batch["image"] / np.float32(255), ((0, 0), (1, 1), (1, 1)))
    blurred = sum(padded[:, y : y + 28 : 2, x : x + 28 : 2] for y in range(3) for x in range(3))
    return blurred.reshape(len(blurred), -1) / 9


class Model:
    """A support vector machine. Its scores are the margins against each other digit, as logits."""

    def __init__(self, batch):
        self._machine = SVC(C=10, decision_function_shape="ovo").fit(features(batch), batch["label"])

    def __call__(self, batch):
        margins = np.full((len(batch["image"]), 10, 10), np.inf)
        first, second = np.triu_indices(10, 1)
        margins[:, first, second] = self._machine.decision_function(features(batch))
        margins[:, second, first] = -margins[:, first, second]
        return 3 * margins.min(axis=2)


def rows(dataset, split):
    ds = prebatch.open(dataset, split)
    return ds.take(np.arange(len(ds)), ["image", "label"])


def teacher():
    """What `label` calls, once. A real one would load a checkpoint; this one trains on what the dataset shows."""
    return trained(os.environ["SELF_TRAINING_DATASET"])


def trained(dataset):
    batch = rows(dataset, "train")
    return Model({name: values[batch["label"] >= 0] for name, values in batch.items()})


def write(mnist, dataset, labels_kept, seed):
    images = np.frombuffer(gzip.decompress((mnist / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((mnist / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    images, order = images.reshape(-1, 28, 28), np.random.default_rng(seed).permutation(len(labels))

    def examples(numbers, labelled):
        for place, number in enumerate(numbers):
            digit = labels[number] if place < labelled else -1
            yield {"key": f"digit-{number}", "image": images[number], "label": np.int32(digit)}

    splits = {"test": examples(order[:TEST_DIGITS], TEST_DIGITS), "train": examples(order[TEST_DIGITS:], labels_kept)}
    return prebatch.write(splits, dataset, classes=list("0123456789"), overwrite=True, show_progress=False)


def report(number, dataset, size):
    test, figures = rows(dataset, "test"), prebatch.open(dataset).manifest.splits["train"].labels
    accuracy = np.mean(trained(dataset)(test).argmax(axis=1) == test["label"])
    print(
        f"round {number}: {figures.get('pseudo', 0):,} model-labelled rows, test accuracy {accuracy:.1%}, "
        f"wrote {size_text(size)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    beside = pathlib.Path(__file__).parents[2] / "shared" / "data" / "mnist"
    parser.add_argument("--mnist", type=pathlib.Path, default=beside, help="the folder with MNIST's t10k files")
    parser.add_argument("--output", default="self-training", help="the dataset to write, or to replace")
    parser.add_argument("--labels", type=int, default=300, help="how many digits keep their true label")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dataset = os.environ["SELF_TRAINING_DATASET"] = arguments.output

    report(0, dataset, write(arguments.mnist, dataset, arguments.labels, arguments.seed).total_bytes)
    for number, threshold in enumerate(THRESHOLDS, 1):
        settings = {"teacher": f"{__file__}:teacher", "min_confidence": threshold, "batch_size": 1024}
        # The teacher's code is the same in each round, so `force` says that it has learnt since.
        manifest = label(dataset, {"pseudo_labels": settings}, force=True).manifest
        report(number, dataset, manifest.history[-1]["bytes_written"])
    print(f"Every round is still there to open. Try: prebatch history {dataset}")


if __name__ == "__main__":
    main()
