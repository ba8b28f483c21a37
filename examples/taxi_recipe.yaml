# From the repository's root, on TFX's taxi trips as TFRecord files:
#   prebatch build examples/taxi_recipe.yaml --input TAXI_RECORDS --output taxi
description: Chicago taxi trips, with scaled, bucketed and numbered features
source: tfrecord
analysis:
  preprocessing_fn: examples/taxi_preprocessing.py:preprocessing_fn
