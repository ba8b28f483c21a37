"""The model behind `pseudo_labels.teacher`. Only `models` and `labeller` import TensorFlow."""
