"""Does the read order cost accuracy? Trains a BatchNorm network on MNIST, sorted by class, in several orders.

python -m benchmarks.batch_norm --mnist FOLDER
"""

import argparse
import gzip
import itertools
import pathlib
import tempfile
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import prebatch
from beam_jobs.build import build

WIDTHS = (784, 128, 64, 10)
PEAK_RATE, MOMENTUM, STATISTICS_MOMENTUM = 0.05, 0.9, 0.99
FIELDS = {"image": {"dtype": "uint8", "shape": [784]}, "label": {"dtype": "uint8"}}

Order = Callable[[prebatch.Dataset, int, int], Iterator[np.ndarray]]


def read_mnist(folder: pathlib.Path) -> np.ndarray:
    """Rows of 784 pixels and a label, from the folder's first pair of gzipped IDX files."""
    images = min(folder.glob("*images-idx3-ubyte.gz"), default=None)
    if images is None:
        raise SystemExit(f"{folder} has no file like t10k-images-idx3-ubyte.gz.")
    labels = images.with_name(images.name.replace("images-idx3", "labels-idx1"))
    pixels = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16).reshape(-1, 784)
    return np.column_stack([pixels, np.frombuffer(gzip.decompress(labels.read_bytes()), np.uint8, offset=8)])


def default_order(ds: prebatch.Dataset, batch: int, seed: int) -> Iterator[np.ndarray]:
    return (step["_index"] for step in ds.train(batch, seed=seed, columns=[]))


def full_shuffle(ds: prebatch.Dataset, batch: int, seed: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    while True:
        yield from random.permutation(len(ds)).reshape(-1, batch)


def frozen_batches(ds: prebatch.Dataset, batch: int, seed: int) -> Iterator[np.ndarray]:
    """The stored batches in a new order for each epoch, but always with the same members."""
    random = np.random.default_rng(seed)
    while True:
        yield from random.permutation(np.arange(len(ds)).reshape(-1, batch))


ORDERS: dict[str, Order] = {
    "frozen stored batches": frozen_batches,
    "prebatch's default": default_order,
    "full shuffle": full_shuffle,
}


def forward(params: dict, pixels: jax.Array, statistics: list | None = None) -> tuple[jax.Array, list]:
    """Normalises by the batch's own mean and variance, unless given running ones."""
    x = pixels / 255
    seen = []
    for layer, (weights, scale, shift) in enumerate(params["hidden"]):
        x = x @ weights
        mean, variance = statistics[layer] if statistics else (x.mean(0), x.var(0))
        seen.append((mean, variance))
        x = jax.nn.relu((x - mean) * jax.lax.rsqrt(variance + 1e-5) * scale + shift)
    return x @ params["head"], seen


def loss_of(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return -(jax.nn.one_hot(labels, WIDTHS[-1]) * jax.nn.log_softmax(logits)).sum(-1).mean()


def initial(seed: int) -> dict:
    random = np.random.default_rng([seed, 1])
    *hidden, head = (random.normal(0, a**-0.5, (a, b)).astype(np.float32) for a, b in itertools.pairwise(WIDTHS))
    return {"hidden": [(w, np.ones_like(w[0]), np.zeros_like(w[0])) for w in hidden], "head": head}


@jax.jit
def train_and_score(params: dict, rows: jax.Array, train: dict, test: dict) -> tuple[jax.Array, jax.Array]:
    """Held-out accuracy in percent, and loss, after SGD over `rows`: [steps, batch] positions in the split."""

    def objective(params: dict, at: jax.Array) -> tuple[jax.Array, list]:
        logits, seen = forward(params, train["image"][at])
        return loss_of(logits, train["label"][at]), seen

    def step(state: tuple, inputs: tuple) -> tuple[tuple, None]:
        params, velocity, statistics = state
        at, rate = inputs
        gradients, seen = jax.grad(objective, has_aux=True)(params, at)
        velocity = jax.tree.map(lambda old, new: MOMENTUM * old + new, velocity, gradients)
        params = jax.tree.map(lambda value, change: value - rate * change, params, velocity)
        statistics = jax.tree.map(lambda old, new: new + STATISTICS_MOMENTUM * (old - new), statistics, seen)
        return (params, velocity, statistics), None

    start = params, jax.tree.map(jnp.zeros_like, params), [(jnp.zeros(n), jnp.ones(n)) for n in WIDTHS[1:-1]]
    (params, _, statistics), _ = jax.lax.scan(step, start, (rows, jnp.linspace(PEAK_RATE, 0, len(rows))))
    logits, _ = forward(params, test["image"], statistics)
    return 100 * (logits.argmax(-1) == test["label"]).mean(), loss_of(logits, test["label"])


def built(rows: np.ndarray, batch: int, folder: pathlib.Path) -> str:
    """Holds out a fifth, and builds the rest from a file sorted by class."""
    rows = np.random.default_rng(0).permutation(rows)
    cut = len(rows) * 4 // 5 // batch * batch
    (folder / "raw").mkdir()
    rows[np.argsort(rows[:cut, -1], kind="stable")].tofile(folder / "raw" / "train.bin")
    rows[cut:].tofile(folder / "raw" / "test.bin")
    build("fixed_length", str(folder / "raw"), str(folder / "built"), {"fields": FIELDS, "stored_batch": batch})
    return str(folder / "built")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=pathlib.Path, required=True, help="a folder of MNIST's .gz files")
    parser.add_argument("--batch-size", type=int, default=16, help="also the stored batch")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        root = built(read_mnist(args.mnist), args.batch_size, pathlib.Path(folder))
        ds, held_out = prebatch.open(root, "train"), prebatch.open(root, "test")
        train, test = (next(iter(split.eval(len(split)))) for split in (ds, held_out))
        steps = args.epochs * len(ds) // args.batch_size
        print(f"{len(ds):,} training and {len(held_out):,} held-out images, batch {args.batch_size}, ", end="")
        print(f"{args.epochs} epochs; mean ± standard deviation over {args.seeds} seeds")
        print(f"{'order':<24}{'accuracy, %':<16}{'range':<16}loss")
        for name, order in ORDERS.items():
            scores = []
            for seed in range(args.seeds):
                rows = np.stack(list(itertools.islice(order(ds, args.batch_size, seed), steps)))
                scores.append(train_and_score(initial(seed), rows, train, test))
            accuracy, loss = np.array(scores).T
            print(
                f"{name:<24}{accuracy.mean():.2f} ± {accuracy.std(ddof=1):<8.2f}"
                f"{accuracy.min():.2f} to {accuracy.max():<7.2f}{loss.mean():.4f} ± {loss.std(ddof=1):.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
