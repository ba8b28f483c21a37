"""A tf.Transform `preprocessing_fn` for TFX's Chicago taxi trips. taxi_recipe.yaml names it."""

import tensorflow as tf
import tensorflow_transform as tft


def filled(values, default=0):
    """One number a row. A feature that some records leave empty arrives as lists of none or one."""
    if isinstance(values, tf.RaggedTensor):
        values = values.to_tensor(default, shape=(None, 1))[:, 0]
    return tf.cast(values, tf.float32)


def preprocessing_fn(inputs):
    outputs = {}
    for name in ("trip_miles", "trip_seconds", "fare"):
        outputs[f"{name}_z"] = tft.scale_to_z_score(filled(inputs[name]))
    for name in ("pickup_latitude", "pickup_longitude"):
        outputs[f"{name}_bucket"] = tft.bucketize(filled(inputs[name]), num_buckets=10)
    for name in ("payment_type", "company"):
        outputs[f"{name}_id"] = tft.compute_and_apply_vocabulary(
            inputs[name], top_k=1000, num_oov_buckets=10, vocab_filename=name
        )
    outputs["big_tipper"] = filled(inputs["tips"]) > 0.2 * filled(inputs["fare"])
    return outputs
