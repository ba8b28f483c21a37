"""Small generated teachers and photos. Every teacher computes `logits`, so NumPy can say what it should give."""

import numpy as np
from PIL import Image

CLASSES = ["ant", "bee", "cat", "dog"]
SIZE = 14  # S4L's ratio makes the shorter side 16 first.


def weights(classes=4, size=SIZE):
    """A weight for every pixel, so that any shift, turn or change of scale shows."""
    return np.random.default_rng(1).normal(0, 1.5 / size, (size * size * 3, classes)).astype(np.float32)


def keras_teacher(path, *, classes=4, first=(), softmax=False, kernel=None):
    import keras

    dense = keras.layers.Dense(classes, use_bias=False, activation="softmax" if softmax else None)
    model = keras.Sequential([keras.Input((SIZE, SIZE, 3)), *first, keras.layers.Flatten(), dense])
    dense.set_weights([weights(classes) if kernel is None else kernel])
    model.save(path)
    return path


def saved_teacher(path, *, shape=(None, SIZE, SIZE, 3), dtype="float32", before=lambda x: x, names=None, kernel=None):
    """By default with the names that S4L exports."""
    import tensorflow as tf

    signature, output = names or ("representation", "classes")
    module = tf.Module()
    module.kernel = tf.Variable(weights() if kernel is None else kernel)

    @tf.function(input_signature=[tf.TensorSpec(shape, dtype)], autograph=False)
    def call(images):
        flat = tf.reshape(before(images), [-1, module.kernel.shape[0]])
        return {output: flat @ module.kernel, "pre_logits": flat}

    tf.saved_model.save(module, str(path), signatures={signature: call})
    return path


def write_photo(path, seed):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse.resize(rng.integers(12, 60, 2).tolist(), Image.BICUBIC).save(path)


def write_photos(folder, per_class=3):
    for number, name in enumerate(CLASSES):
        for index in range(per_class):
            write_photo(folder / "train" / name / f"{index}.png", (0, number, index))
        write_photo(folder / "validation" / name / "0.png", (1, number))
    return folder


def s4l_prediction(file, crops=1, turns=1):
    """The label and confidence by S4L's steps, with TensorFlow's resize."""
    import tensorflow as tf

    photo = np.asarray(Image.open(file).convert("RGB"))
    height, width = (round(side * 16 / min(photo.shape[:2])) for side in photo.shape[:2])
    small = np.rint(tf.compat.v1.image.resize_area(photo[None], (height, width))[0]) / 127.5 - 1
    down, across = height - SIZE, width - SIZE
    corners = [(down // 2, across // 2), (0, 0), (0, across), (down, 0), (down, across)][:crops]
    views = [tf.image.rot90(small[y : y + SIZE, x : x + SIZE], k) for y, x in corners for k in range(turns)]
    mean = np.mean([np.ravel(view) @ weights() for view in views], axis=0)
    return int(mean.argmax()), float(np.max(tf.nn.softmax(mean)))
