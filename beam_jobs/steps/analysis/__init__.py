"""The tf.Transform stage. Its modules import TensorFlow, so only a build with `analysis` loads them."""
