"""Trains a small image classifier with PyTorch's DDP. Run it again to resume, on any number of processes.

torchrun --nproc-per-node 2 examples/train_torch.py DATASET --checkpoint run.pt --steps 100
python examples/train_torch.py DATASET --checkpoint run.pt --steps 200
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import prebatch
import prebatch.torch

HELD_OUT = ("validation", "val", "test")  # A recipe's `holdout` makes `val`.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="the --output of prebatch build")
    parser.add_argument("--checkpoint", required=True, help="a file that every process can read")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=32, help="over all processes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eval-split", help="by default the first there is of " + ", ".join(HELD_OUT))
    parser.add_argument("--cuda", action="store_true", help="a GPU for each process, and NCCL in place of gloo")
    parser.add_argument("--print-rows", action="store_true", help="print each step's `_index` on each rank")
    return parser.parse_args()


def classifier(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, 16, 4, stride=4, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def save(path: str, state: dict[str, object]) -> None:
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    with open(path + ".partial", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(path + ".partial", path)  # A kill leaves the old checkpoint or the new one.


def say(line: str) -> None:
    """In one write, so that the ranks' lines do not run into each other."""
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def main() -> None:
    args = parse_arguments()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if args.cuda else torch.device("cpu")
    if args.cuda:
        torch.cuda.set_device(device)
    if is_distributed := "RANK" in os.environ:
        dist.init_process_group("nccl" if args.cuda else "gloo")
    rank = dist.get_rank() if is_distributed else 0

    ds = prebatch.open(args.dataset, "train")
    if "image" not in ds.spec or not ds.classes:
        sys.exit(f"{args.dataset} has no images with classes. Build one with the imagenet or image_folder recipe.")
    eval_split = args.eval_split or next((name for name in HELD_OUT if name in ds.manifest.splits), None)
    if eval_split is None:
        sys.exit(f"{args.dataset} has no split to evaluate on. Pass --eval-split, or build with --set holdout=0.1.")
    held_out = prebatch.open(args.dataset, eval_split)
    options = {"device": device, "ops": True, "channels_first": True}
    loader = prebatch.torch.train(ds, args.batch_size, seed=args.seed, **options)

    torch.manual_seed(args.seed)
    model = classifier(ds.spec["image"].shape[-1], len(ds.classes)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint, map_location=device)
        for name, part in parts.items():
            part.load_state_dict(saved[name])  # The loader refuses another dataset, seed or batch size.
    trained = nn.parallel.DistributedDataParallel(model) if is_distributed else model

    with loader:
        while (step := loader.step) < args.steps:
            batch = next(loader)
            if args.print_rows:
                say(f"rows of step {step} on rank {rank}: {batch['_index'].tolist()}")
            # A mean over all rows, unlabelled ones too, is the same on any number of processes.
            logits, labels = trained(batch["image"].float()), batch["label"].long()
            loss = nn.functional.cross_entropy(logits, labels, ignore_index=-1, reduction="none").mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if rank == 0 and (loader.step % args.save_every == 0 or loader.step == args.steps):
                save(args.checkpoint, {name: part.state_dict() for name, part in parts.items()})
                waiting = loader.stats()["waiting_fraction"]
                say(f"step {loader.step}: loss {loss.item():.5f}, {waiting:.0%} of the time waiting for data")

    right = torch.zeros((), dtype=torch.int64, device=device)
    with torch.no_grad():
        for batch in prebatch.torch.eval(held_out, args.batch_size, **options):
            right += ((model(batch["image"].float()).argmax(-1) == batch["label"]) & batch["_mask"]).sum()
    if is_distributed:
        dist.all_reduce(right)
        dist.destroy_process_group()
    if rank == 0:
        say(f"{eval_split}: {right.item()} of {len(held_out)} right")


if __name__ == "__main__":
    try:
        main()
    except prebatch.PrebatchError as error:
        sys.exit(str(error))
