"""Any teacher behind one interface: from rows to a class, a confidence and soft labels for each."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.labels import deciding
from beam_jobs.labels.teacher.class_maps import ClassMap
from beam_jobs.labels.teacher.scores import ScoreReader
from beam_jobs.recipe import plugins
from beam_jobs.recipe.settings import PseudoLabels, is_function
from prebatch.errors import InputError, UsageError
from prebatch.format.columns import Spec, as_rows
from prebatch.reader.gather import Batch
from prebatch.table import probes
from prebatch.table.functions import WatchedBatch, blaming
from transforms import quiet_import

Row = Mapping[str, Any]


class Teacher:
    """Making one loads the model. Threads can share it."""

    def __init__(self, location: str, settings: PseudoLabels, classes: Sequence[str] | None) -> None:
        self._settings = settings
        self._map = ClassMap(settings, classes)
        self._model: _FunctionTeacher | _NetworkTeacher
        if is_function(location):
            self._model = _FunctionTeacher(location, settings)
        else:
            self._model = _NetworkTeacher(location, settings, None if settings.class_map else classes)
        self.rows_at_once = self._model.rows_at_once

    @property
    def description(self) -> dict[str, Any]:
        """How it is run, and the columns that it has read so far."""
        return {**self._model.description, "reads": sorted(self._model.read)}

    def reads(self, columns: Spec, is_squeezed: bool = False) -> list[str]:
        """A teacher never sees a label. `is_squeezed` says that `height` and `width` have a photo's true size."""
        if isinstance(self._model, _NetworkTeacher):
            wanted = ["key", "image", "height", "width"] if is_squeezed else ["key", "image"]
            return [name for name in wanted if name in columns]
        return [name for name in columns if name not in ("label", *deciding.PSEUDO_COLUMNS)]

    def look(self, row: Row) -> Any:
        """The work on one row, which needs no model."""
        return self._model.look(row)

    def predict(self, keys: Sequence[str], looked: list[Any]) -> np.ndarray:
        """An array of `deciding.predicted_fields`."""
        return self._predictions(keys, self._model.shares(looked))

    def predict_batch(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        keys = list(batch["key"])
        if isinstance(self._model, _FunctionTeacher):
            return self._predictions(keys, self._model.shares_of_batch(dict(batch)))
        return self.predict(keys, [self.look(row) for row in as_rows(batch)])

    def labels_under(self, keys: Mapping[str, Any], looked: list[np.ndarray]) -> np.ndarray:
        """What a network would say of each photo's first view, with those `keys` for its pixels' range."""
        assert isinstance(self._model, _NetworkTeacher)
        first_views = np.stack([views[:1] for views in looked])
        return self._map.apply(self._model.labeller.under(keys).shares(first_views)).argmax(axis=1)

    def still_gives(self, rows: Batch | list[Any], said: np.ndarray) -> bool:
        """Whether it predicts for a batch, or for what `look` gave, what it `said` before.

        A network is known by its files, and is not asked.
        """
        if isinstance(self._model, _NetworkTeacher) or not len(said):
            return True

        def model(batch: Batch) -> Batch:
            predictions = self.predict_batch(batch)
            return {name: predictions[name] for name in ("prediction", "confidence")}

        whole = _batch_of(rows) if isinstance(rows, list) else rows
        batch = {name: values[: self.rows_at_once] for name, values in whole.items()}
        earlier = {name: said[name][: self.rows_at_once] for name in ("prediction", "confidence")}
        return probes.agrees(model, batch, model({name: values.copy() for name, values in batch.items()}), earlier)

    def _predictions(self, keys: Sequence[str], shares: np.ndarray) -> np.ndarray:
        if (broken := ~np.isfinite(shares).all(axis=1)).any():
            raise InputError(
                f"The teacher gives NaN or infinite scores for {keys[broken.argmax()]!r}. Check its weights."
            )
        shares = self._map.apply(shares)
        predictions = np.zeros(len(keys), deciding.predicted_fields(self._settings))
        predictions["prediction"] = shares.argmax(axis=1)
        predictions["confidence"] = shares.max(axis=1).clip(0, 1)
        if count := self._settings.top_k:
            if count > shares.shape[1]:
                raise UsageError(f"pseudo_labels.top_k is {count}, but there are only {shares.shape[1]} classes.")
            best = np.argsort(-shares, axis=1, kind="stable")[:, :count]
            predictions[deciding.TOP_LABELS] = best
            predictions[deciding.TOP_SCORES] = np.take_along_axis(shares, best, axis=1).clip(0, 1)
        return predictions


def _batch_of(rows: list[Row]) -> Batch:
    return {name: _stacked([row[name] for row in rows]) for name in rows[0]}


class _NetworkTeacher:
    """A TensorFlow or Keras model, which sees crops of `image`."""

    def __init__(self, location: str, settings: PseudoLabels, classes: Sequence[str] | None) -> None:
        module = quiet_import.with_tensorflow("beam_jobs.labels.teacher.labeller")
        self.labeller = module.Labeller(location, settings, classes)
        self.rows_at_once = self.labeller.photos_at_once
        self.description = self.labeller.description
        self.read = {"image", "height", "width"}

    def look(self, row: Row) -> np.ndarray:
        image = row.get("image")
        if not (
            isinstance(image, np.ndarray)
            and image.dtype == np.uint8
            and image.ndim > 1
            and image.shape[2:] in ((), (1,), (3,))
        ):
            actual = "absent" if image is None else f"{np.asarray(image).dtype} {list(np.shape(image))}"
            raise UsageError(
                f"A teacher needs a uint8 `image`, RGB or grey, but for {row['key']!r} it is {actual}. "
                "For other rows, give a function as the teacher."
            )
        pixels = np.atleast_3d(image)
        true_size = (int(row["height"]), int(row["width"])) if "height" in row and "width" in row else None
        return self.labeller.views_of(pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2), true_size)

    def shares(self, looked: list[np.ndarray]) -> np.ndarray:
        return self.labeller.shares(np.stack(looked))


class _FunctionTeacher:
    """The user's own: a function that returns a callable from a batch to scores."""

    def __init__(self, location: str, settings: PseudoLabels) -> None:
        self._location = location
        self._lock = threading.Lock()
        make = plugins.load(location)
        with blaming(f"While loading the teacher {location}."):
            self._call = make() if callable(make) else None
        if not callable(self._call):
            raise UsageError(
                f"The teacher {location} must take no arguments, and return a function from a batch to scores."
            )
        self.rows_at_once = settings.batch_size
        self.description = {"outputs": settings.scores}
        self._reader = ScoreReader(settings)
        self.read: set[str] = set()

    def look(self, row: Row) -> Row:
        return row

    def shares(self, looked: list[Row]) -> np.ndarray:
        return self.shares_of_batch(_batch_of(looked))

    def shares_of_batch(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        return self._reader.shares(self._scores(batch)[:, None])

    def _scores(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        count = len(batch["key"])
        where = f"At record {batch['key'][0]}, or another of the teacher's batch."
        with self._lock, blaming(where):  # A user's model need not be safe for threads.
            given = self._call(WatchedBatch(batch, self.read))  # type: ignore[misc]
        try:
            scores = np.asarray(given, np.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"The teacher {self._location} must give an array of scores, but NumPy cannot take its "
                f"{type(given).__name__}: {str(error)[:200]}"
            ) from None
        if scores.ndim != 2 or len(scores) != count or scores.shape[1] < 2:
            raise UsageError(
                f"The teacher {self._location} must give scores of the shape [rows, classes], but for {count} rows it "
                f"gave {list(scores.shape)}. Two classes need two columns. With scikit-learn, use predict_proba."
            )
        return scores


def _stacked(values: list[Any]) -> np.ndarray:
    """Text, bytes and lists of any length make an array of objects, as in the reader's batches."""
    if isinstance(values[0], np.generic | np.ndarray):
        return np.stack(values)
    stacked = np.empty(len(values), object)
    for place, value in enumerate(values):
        stacked[place] = getattr(value, "values", value)
    return stacked
