"""Builds with a TFDS Beam builder, on the runner and the threads that prebatch uses locally."""

import sys
from typing import Any

import apache_beam as beam
import numpy as np
import tensorflow_datasets as tfds
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tensorflow_datasets.core.utils import gcs_utils

from benchmarks.peers import CORES, class_tars


class Photos(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, tar: str, **options: Any) -> None:
        self._tar = tar
        super().__init__(**options)

    def _info(self) -> tfds.core.DatasetInfo:
        # Raw bytes: the default would store each pixel as an integer, and `Image` would compress them as PNG.
        image = tfds.features.Tensor(shape=(256, 256, 3), dtype=np.uint8, encoding=tfds.features.Encoding.BYTES)
        features = tfds.features.FeaturesDict({"key": tfds.features.Text(), "image": image, "label": np.int32})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> beam.PTransform:
        units = beam.Create(class_tars.units(self._tar))
        return units | beam.FlatMap(class_tars.examples) | beam.Map(lambda example: (example["key"], example))


def build(tar: str, output: str) -> int:
    gcs_utils._is_gcs_disabled = True
    builder = Photos(tar, data_dir=output)
    options = PipelineOptions([], direct_num_workers=CORES, direct_running_mode="in_memory")
    config = tfds.download.DownloadConfig(beam_runner=FnApiRunner(), beam_options=options, try_download_gcs=False)
    builder.download_and_prepare(download_config=config)
    return builder.info.splits["train"].num_examples


if __name__ == "__main__":
    print(f"\nexamples: {build(*sys.argv[1:])}")
