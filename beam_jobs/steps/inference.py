"""Runs the teacher through Beam's RunInference, which loads it once in each worker process."""

from collections.abc import Sequence
from typing import Any

import apache_beam as beam
from apache_beam.ml.inference.base import ModelHandler, RunInference

from beam_jobs.labels.teacher.memory import Remembering
from beam_jobs.labels.teacher.teachers import Teacher
from beam_jobs.steps import predict
from beam_jobs.steps.job import Job, Task


def run_teacher(job: Job, tasks: list[Task]) -> beam.PTransform:
    """From tasks to the URLs of their parts of the prediction table."""
    return RunInference(_Handler(job, sum(task.size for task in tasks)))


class _Handler(ModelHandler):
    """An element is a unit, whose photos are cut into batches of a pinned size inside `predict_unit`.

    With photos as elements, Beam would mix units in a batch as timing has it, and no part could be written
    before a shuffle had brought all predictions together, which would leave nothing to resume from.
    """

    def __init__(self, job: Job, total_bytes: int) -> None:
        super().__init__(min_batch_size=1, max_batch_size=1)
        self._job, self._total_bytes = job, total_bytes

    def load_model(self) -> Remembering:
        job = self._job
        with job.channel.working():
            job.channel.check()  # Stops here if another worker has failed.
            assert job.recipe.pseudo_labels
            teacher = Teacher(job.provenance["teacher"]["location"], job.recipe.pseudo_labels, job.classes)
            return Remembering(teacher, job.recipe.pseudo_labels, predict.earlier_table(job))

    def run_inference(self, batch: Sequence[Task], model: Remembering, inference_args: Any = None) -> list[str]:
        with self._job.channel.working():
            return [predict.predict_unit(task, self._job, model, self._total_bytes) for task in batch]
