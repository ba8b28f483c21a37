"""examples/train_torch.py on two gloo processes."""

import json
import os
import pathlib
import re
import socket
import subprocess
import sys

import pytest
import torch

import prebatch

REPOSITORY = pathlib.Path(__file__).parents[2]


def start(root, checkpoint, steps, output, **environment):
    flags = ["--checkpoint", checkpoint, "--steps", steps, "--save-every", 5, "--batch-size", 16, "--print-rows"]
    return subprocess.Popen(
        [sys.executable, REPOSITORY / "examples/train_torch.py", root, *map(str, flags)],
        env=os.environ | {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"} | environment,
        stdout=output,
        text=True,
    )


def alone(root, checkpoint, steps):
    with start(root, checkpoint, steps, subprocess.PIPE) as process:
        text = process.stdout.read()
    assert process.returncode == 0
    return text


def rows_by_step(*texts):
    rows = {}
    for step, found in re.findall(r"rows of step (\d+) on rank \d+: (\[.*\])\n", "".join(texts)):
        rows.setdefault(int(step), []).extend(json.loads(found))
    return rows


@pytest.mark.slow
def test_two_ranks_killed_and_resumed_as_one_see_the_rows_of_an_unbroken_run(root, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "WORLD_SIZE": "2"}
    cluster["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    killed, first_text = tmp_path / "killed.pt", ""
    with (tmp_path / "second.log").open("w") as log:
        ranks = [
            start(root, killed, 10**9, out, RANK=str(at), **cluster) for at, out in enumerate([subprocess.PIPE, log])
        ]
    try:
        for line in ranks[0].stdout:
            first_text += line
            if line.startswith("rows of step 17 "):
                break
    finally:
        for rank in ranks:
            rank.kill()
    first_text += ranks[0].stdout.read()
    for rank in ranks:
        rank.communicate()

    saved = torch.load(killed)["loader"]["step"]
    steps = saved + 40
    resumed, straight = alone(root, killed, steps), alone(root, tmp_path / "straight.pt", steps)
    before, after = rows_by_step(first_text, (tmp_path / "second.log").read_text()), rows_by_step(resumed)
    assert saved >= 15 and min(after) == saved
    seen = [before[step] for step in range(saved)] + list(after.values())
    assert seen == list(rows_by_step(straight).values())
    assert seen == [batch["_index"].tolist() for _, batch in zip(seen, prebatch.open(root).train(16), strict=False)]
    torch.testing.assert_close(
        torch.load(killed)["model"], torch.load(tmp_path / "straight.pt")["model"], atol=1e-3, rtol=0
    )
    assert int(resumed.splitlines()[-1].split()[1]) > 40  # Of 53, in three classes.
