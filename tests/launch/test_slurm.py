"""Builds and changes on a real Slurm cluster."""

import concurrent.futures
import contextlib
import os
import pathlib
import random
import re
import shutil
import signal
import subprocess
import sys

import pytest

import prebatch
from beam_jobs import build as building
from beam_jobs.changes.appending import append
from beam_jobs.changes.compacting import compact
from beam_jobs.changes.labelling import label
from prebatch import storage
from tests import photos, slurm, stores
from tests.builds import build, read_rows, stored_bytes
from tests.changes import changed

pytestmark = pytest.mark.slurm

PLUGINS = """
import ctypes, os, time

def waits(example):
    here = os.path.dirname(__file__)
    if example["text"].endswith(" 3") and os.path.exists(here + "/gate"):
        open(here + "/waiting." + os.environ["SLURM_JOB_ID"], "w").close()
        while os.path.exists(here + "/gate"):
            time.sleep(0.05)
    return True

def raises(example):
    raise ValueError("planned")

def segfaults(example):
    return ctypes.string_at(0)
"""


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if os.geteuid() or not shutil.which("slurmctld"):
        pytest.skip("needs root, and Debian's munge, slurmctld, slurmd and slurm-client")
    with slurm.running():
        yield


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(repository := pathlib.Path(__file__).parents[2])
    monkeypatch.setenv("PYTHONPATH", str(repository))
    monkeypatch.chdir(tmp_path)
    texts = {f"raw/{name}.txt": "".join(f"{name} {n}\n" for n in range(50)) for name in "abcdefgh"}
    return photos.write(tmp_path, {"mine.py": PLUGINS, **texts})


def on_slurm(*flags, input="raw", output="out", **keys):
    return building.build("text_lines", input, output, keys, runner_config="slurm", beam_flags=flags).manifest


def waiting_jobs(folder):
    return {path.suffix[1:] for path in folder.glob("waiting.*")}


@pytest.mark.slow
def test_cancelled_and_pre_empted_jobs_change_no_byte(folder):
    keys = {"filters": "mine.py:waits", "stored_batch": 8, "shard_bytes": 1000}
    local, draws = build("text_lines", "raw", "local", **keys), random.Random(0)
    (folder / "gate").touch()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        built = pool.submit(on_slurm, "--max_running=3", "--time=0:30:00", "--memory=1G", **keys)
        try:
            slurm.wait_for(lambda: len(waiting_jobs(folder)) == 3 or built.done())
            assert slurm.jobs(fields="%l %m") == ["30:00 1G"] * 3  # In two arrays, since one takes only two.
            slurm.ask("scancel", draws.choice(slurm.jobs()))
            slurm.wait_for(lambda: len(waiting_jobs(folder)) == 4)
            slurm.ask("sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true")
            slurm.wait_for(lambda: slurm.jobs("--states=PREEMPTED"))
        finally:
            (folder / "gate").unlink()
        for _ in range(4):
            slurm.wait_for(lambda: slurm.jobs("--states=RUNNING") or built.done())
            concurrent.futures.wait([built], draws.uniform(0, 3))
            queued = slurm.jobs("--partition=main")
            assert len(queued) <= 3
            with contextlib.suppress(IndexError, subprocess.CalledProcessError):  # It may have ended meanwhile.
                slurm.ask("scancel", draws.choice(queued))
        assert built.result() == local
    assert stored_bytes("out") == stored_bytes("local")
    assert not (folder / ".prebatch-slurm").exists() and not (folder / "out" / "_staging").exists()


@pytest.mark.slow
def test_analysis_with_every_file_in_a_bucket(folder):
    keys = {"analysis": {"vocabularies": {"text": {"length": 4}}}}
    with stores.serve("s3", folder) as store:
        output = store.new_folder()
        built = on_slurm("--max_running=1", "--cpus=2", input=store.upload(folder / "raw"), output=output, **keys)
        (shard,) = built.splits["train"].shards
        data = storage.read(f"{output}/{shard}")
    build("text_lines", "raw", "local", **keys)
    assert data == stored_bytes("local")[storage.name(shard)]
    assert all(len(row["text_ids"]) == 4 for row in read_rows("local").values())


@pytest.mark.slow
def test_a_dataset_changes_as_it_does_locally_and_only_the_teacher_gets_a_gpu(folder):
    more = changed.table(folder / "more.csv", map(changed.example, range(40, 50)))
    flags, before = ["--gpus=1", "--gpu_partition=urgent", "--max_running=1"], slurm.jobs("--states=all")
    for name, running in {"local": {}, "slurm": {"runner_config": "slurm", "beam_flags": flags}}.items():
        root = changed.written(folder / name)
        append(root, more, **running)
        label(root, {"pseudo_labels.teacher": changed.teacher, "pseudo_labels.min_confidence": 0.6}, **running)
        compact(root, **running)
    assert 0 < len(changed.rows(folder / "slurm")) < 50
    assert prebatch.open(folder / "slurm").fingerprint == prebatch.open(folder / "local").fingerprint
    asked = {
        ("Labelling" in command, partition, "gpu" in gpus)
        for job, partition, gpus, command in map(str.split, slurm.jobs("--states=all", fields="%i %P %b %o"))
        if job not in before
    }
    assert asked == {(True, "urgent", True), (False, "main", False)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause"), [("raises", "ValueError: planned.*At record"), ("segfaults", r"working on \S+raw/a\.txt")]
)
def test_a_task_that_keeps_failing_names_its_cause_and_its_log(folder, name, cause):
    with pytest.raises(prebatch.PrebatchError, match=cause) as raised:
        on_slurm("--max_running=1", filters=f"mine.py:{name}")
    log = pathlib.Path(re.search(r"log is (\S+)$", str(raised.value))[1]).read_text()
    assert ("ValueError: planned" if name == "raises" else "Segmentation fault") in log
    assert not (folder / "out" / "manifest.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--partition=absent", "refused.*invalid partition"), ("--time=2:00:00", "never start.*less `time`")],
)
def test_what_the_cluster_will_not_run(flag, message):
    with pytest.raises(prebatch.PrebatchError, match=message):
        on_slurm(flag)
    assert not slurm.jobs("--states=PENDING,RUNNING")


def launched():
    words = ["build", "text_lines", "--input=raw", "--output=out", "--set=filters=mine.py:waits"]
    command = [sys.executable, "-m", "beam_jobs.cli", *words, "--runner-config=slurm", "--", "--max_running=1"]
    command = ["env", "--default-signal=INT,HUP", *command]  # A shell's background jobs start with them ignored.
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def ended_by(number):
    with launched() as launcher:
        try:
            assert launcher.stderr.readline().startswith("Decoding")
        finally:
            launcher.send_signal(number)
        assert "Traceback" not in launcher.stderr.read()
    return launcher.returncode


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGHUP, -signal.SIGHUP)])
def test_a_command_that_is_ended_cancels_only_its_own_jobs(folder, number, status):
    other = slurm.ask("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true").strip()
    (folder / "gate").touch()
    assert ended_by(number) == status
    slurm.wait_for(lambda: slurm.jobs() == [other], 20)
    slurm.ask("scancel", other)


def test_the_next_command_cancels_the_jobs_of_one_that_was_killed(folder):
    (folder / "gate").touch()
    ended_by(signal.SIGKILL)
    assert slurm.jobs()
    ended_by(signal.SIGTERM)
    slurm.wait_for(lambda: not slurm.jobs(), 20)
    assert not (folder / ".prebatch-slurm").exists()
