"""All of a Dataflow launch that can be checked without Dataflow: the job is written to a GCS emulator."""

import json
import os
import pathlib
import subprocess
import sys
import tarfile

import pytest

import prebatch
from beam_jobs import build as building
from prebatch import storage
from tests import photos, stores

REPOSITORY = pathlib.Path(__file__).parents[2]
FLAGS = ["--no_auth", "--project=example", "--region=us-central1", "--temp_location=gs://bucket/tmp"]

# Loads every DoFn as a worker does, and prints the modules of our own functions in them.
LOAD = """
import sys, beam_jobs
from apache_beam.internal import pickler
from apache_beam.portability.api import beam_runner_api_pb2 as api
pickler.set_library("cloudpickle")
graph = api.Pipeline.FromString(open(sys.argv[1], "rb").read())
for transform in graph.components.transforms.values():
    if transform.spec.urn == "beam:transform:pardo:v1":
        if payload := api.ParDoPayload.FromString(transform.spec.payload).do_fn.payload:  # Beam's own have none.
            print(*[argument.__name__ for argument in pickler.loads(payload)[1] if callable(argument)])
print(beam_jobs.__file__)
"""


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with stores.serve("gs", tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.mark.parametrize(
    ("flags", "input", "message"),
    [
        (FLAGS[:1], "gs://bucket/raw", "needs --project=ID and --region=REGION and --temp_location=gs://"),
        (FLAGS[:2] + FLAGS[3:], "gs://bucket/raw", r"needs --region=REGION\."),
        ([*FLAGS, "--temp_location=/tmp"], "gs://bucket/raw", "must be a folder in a bucket"),
        ([*FLAGS, "--temp_location=gs://absent/tmp"], "gs://bucket/raw", "gs://absent"),
        ([*FLAGS, "--max_num_worker=3"], "gs://bucket/raw", "Did you mean 'max_num_workers'"),
        ([*FLAGS, "--max_num_workers=many"], "gs://bucket/raw", "max_num_workers: invalid int"),
        (FLAGS, "/data/raw", r"cannot reach /data/raw \(--input\)"),
    ],
)
def test_what_is_missing_is_named_up_front(bucket, flags, input, message):
    with pytest.raises(prebatch.UsageError, match=message):
        building.build("imagenet", input, "gs://bucket/out", {}, runner_config="dataflow", beam_flags=flags)


def test_a_job_for_a_thousand_class_tars_is_small_and_its_staged_package_loads_it(tmp_path, bucket):
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.options.pipeline_options_validator import PipelineOptionsValidator
    from apache_beam.runners.dataflow import DataflowRunner

    from beam_jobs.launch import runners

    options = PipelineOptions([*runners.config_flags("dataflow"), *FLAGS])
    assert PipelineOptionsValidator(options, DataflowRunner()).validate() == []

    class_tar = photos.tar({"image.JPEG": photos.jpeg(0)})
    input, output = bucket.new_folder(), bucket.new_folder()
    storage.write(f"{input}/ILSVRC2012_img_train.tar", photos.tar({f"n{i:08d}.tar": class_tar for i in range(1000)}))
    storage.write(f"{input}/table.csv", b"key,label,confidence\nimage.JPEG,0,1\n")
    keys = {"pseudo_labels": {"table": f"{input}/table.csv", "max_per_class": 5}}
    flags = [*FLAGS, "--template_location=gs://bucket/template", "--staging_location=gs://bucket/staged"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("beam_jobs.sources.images.image_source._UNIT_BYTES", (1, 1))
        # Even with --no_auth, Beam's file layer would spend 24 seconds looking for credentials.
        patch.setattr("apache_beam.internal.gcp.auth._Credentials._credentials_init", True)
        outcome = building.build("imagenet", input, output, keys, runner_config="dataflow", beam_flags=flags)

    request = storage.read(outcome.template)
    staged = {storage.name(file.url): storage.read(file.url) for file in storage.walk("gs://bucket/staged")}
    assert json.loads(request)["environment"]["workerPools"][0]["machineType"] == "n2-standard-8"
    assert len(request) + len(staged["pipeline.pb"]) < 10_000_000
    (plan,) = (file for file in storage.walk(output) if file.url.endswith("plan.jsonl"))
    assert storage.read(plan.url).count(b".tar") >= 1000

    photos.write(tmp_path, {name: staged[name] for name in ("pipeline.pb", "workflow.tar.gz")})
    with tarfile.open(tmp_path / "workflow.tar.gz") as package:
        package.extractall(tmp_path, filter="data")
    (unpacked,) = tmp_path.glob("prebatch-*")
    environment = {**os.environ, "PYTHONPATH": str(unpacked)}
    command = [sys.executable, "-c", LOAD, tmp_path / "pipeline.pb"]
    worker = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert worker.returncode == 0, worker.stderr
    loaded = worker.stdout.split()
    assert {"stage_task", "check_staged", "_run_task", "lay_out", "publish"} <= set(loaded)
    assert loaded[-1].startswith(str(unpacked))
