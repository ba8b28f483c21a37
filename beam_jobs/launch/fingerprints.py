"""Sums up all that shapes a build's rows, so that work is reused exactly when it would come out the same."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import xxhash

import prebatch
from beam_jobs.copies import benchmark_files
from beam_jobs.labels import prediction_tables
from beam_jobs.labels.teacher import files as teacher_files
from beam_jobs.recipe import filter_calls, plugin_code
from beam_jobs.recipe.keys import Recipe
from beam_jobs.recipe.settings import NOT_IN_PREDICTIONS, is_function
from beam_jobs.source import Source
from beam_jobs.sources import registry
from beam_jobs.steps import signals, versions
from prebatch import storage
from prebatch.storage import FileInfo, folders
from transforms import quiet_import

# Keys that change no stored byte, and keys that act only after staging.
_NOT_IN_DATA = {"description", "online", "max_bad", "check_counts", "expected", "strict"}
_NOT_IN_ROWS = _NOT_IN_DATA | {"stored_batch", "shard_bytes", "labelled", "pseudo_labels", "analysis"}
_NOT_IN_ROWS |= {"near_threshold", "near_distance"}
# Keys that change nothing of what a teacher sees or says, unless the source reads them.
_AFTER_DECODING = {"seed", "dialect", "preprocess", "ops", "roles", "codecs", "filters_after_preprocess"}

# Local files are known by their content up to these totals, which take about a second to read.
_MOST_BYTES_READ, _MOST_FILES_READ = 256 << 20, 10_000


def of(*things: Any) -> str:
    digest = xxhash.xxh3_128()
    for thing in things:
        for item in thing if isinstance(thing, list | Iterator) else [thing]:  # There can be millions.
            digest.update(json.dumps(item).encode())
        digest.update(b"\n")
    return digest.hexdigest()


def libraries() -> dict[str, str | None]:
    return {"prebatch": prebatch.__version__, "prebatch code": signals.code_version(), **versions.recorded()}


def of_files(files: Sequence[FileInfo]) -> str:
    """Changes when one of `files` does, even if `cp -p` or `rsync -t` has kept its size and time.

    On a store, a file's time holds its version. On a disk, small inputs are read. For large ones the time of each
    inode's last change stands in, which no program can set, but which `chmod` and `ln` move too.

    Example:
        fingerprints.of_files(inputs.find_files("/data/scores"))
    """
    local = [file for file in files if storage.is_local(file.url) and file.size and not file.is_folder]
    is_small = len(local) <= _MOST_FILES_READ and sum(file.size for file in local) <= _MOST_BYTES_READ

    def state(file: FileInfo) -> str | int | None:
        try:
            return _checksum(file.url) if is_small else os.stat(file.url).st_ctime_ns
        except OSError:  # The build reports it when it comes to read the file.
            return None

    return of(list(files), [state(file) for file in local])


def of_input(recipe: Recipe, files: list[FileInfo], units: Iterator[Any]) -> str:
    """Of the records that the source gives and the first filters keep."""
    early = {recipe.source, *map(filter_calls.path_of, recipe.filters)}
    depends = [file for url in recipe.depends for file in folders.files_in(url).values()]
    code = [plugin_code.of(path).checksum for path in recipe.plugins if path in early]
    files = [*files, *benchmark_files.files_of(recipe.decontaminate)]
    return of(of_files(files), units, contents([recipe.subset, recipe.classes]), depends, contents(depends), code)


def of_code(recipe: Recipe) -> dict[str, str]:
    """Of each plug-in, and of each file in `depends` unless that may be a teacher's weights."""
    checksums = {path: plugin_code.of(path).checksum for path in recipe.plugins}
    if checksums and not (recipe.pseudo_labels and recipe.pseudo_labels.teacher):
        checksums |= {url: of(contents(folders.files_in(url).values())) for url in recipe.depends}
    return checksums


def of_rows(recipe: Recipe, keys: dict[str, Any], raw_input: str) -> str:
    """Of the staged rows."""
    pseudo = recipe.pseudo_labels
    return of(
        {key: value for key, value in keys.items() if key not in _NOT_IN_ROWS},
        pseudo and (pseudo.label_key, pseudo.original_label_key, pseudo.flag_key),
        bool(pseudo or recipe.labelled),  # Pointers then have more fields.
        raw_input,
        [_with_libraries(path) for path in recipe.plugins],
        libraries(),
    )


def of_dataset(recipe: Recipe, keys: dict[str, Any], rows: str, *others: Any) -> str:
    pseudo = recipe.pseudo_labels
    return of(
        rows,
        {key: value for key, value in keys.items() if key not in _NOT_IN_DATA},
        contents([recipe.labelled]),
        of_files(prediction_tables.files(pseudo.table)) if pseudo and pseudo.table else None,
        _analysis_code(recipe),
        *others,
    )


def of_teacher(recipe: Recipe, source: Source, raw_input: str, classes: list[str] | None) -> dict[str, Any] | None:
    """Which model it is, and where its predictions go. Library versions are left out: the table is to last."""
    if not (pseudo := recipe.pseudo_labels) or not pseudo.teacher:
        return None
    identity = teacher_files.identify(pseudo.teacher, recipe.depends)
    runs_function = is_function(pseudo.teacher)  # It sees the rows after `preprocess`.
    unseen = {"seed", "codecs"} if runs_function else _AFTER_DECODING
    ignored = _NOT_IN_ROWS | (unseen - type(source).model_fields.keys())
    settings = pseudo.model_dump(mode="json", exclude=NOT_IN_PREDICTIONS, exclude_defaults=True)
    predictions = of(
        raw_input,
        {key: value for key, value in registry.as_json(recipe, source).items() if key not in ignored},
        settings,
        [identity.fingerprint, *(plugin_code.of(path).checksum for path in recipe.plugins if runs_function)],
        contents([recipe.labelled]),
        classes,
        *([recipe.lossy_codecs] if runs_function and recipe.lossy_codecs else []),
    )
    return {
        **identity._asdict(),
        "model": of(identity.fingerprint, settings, classes),
        "predictions": f"predictions/{predictions}",
    }


def _with_libraries(plugin: str) -> str:
    code = plugin_code.of(plugin)
    return of(code.checksum, code.libraries())


def _analysis_code(recipe: Recipe) -> list[str | None]:
    if not recipe.analysis:
        return []
    of_tensorflow = [versions.of("tensorflow"), versions.of("tensorflow-transform")]
    if not recipe.analysis.preprocessing_fn:
        return of_tensorflow
    quiet_import.with_tensorflow("tensorflow_transform")  # Before the user's file imports it.
    return [*of_tensorflow, _with_libraries(recipe.analysis.preprocessing_fn)]


def contents(urls: Iterable[str | None]) -> list[str | None]:
    return [url and _checksum(url) for url in urls]


def _checksum(url: str) -> str:
    digest = xxhash.xxh3_128()
    for chunk in storage.read_chunks(url):
        digest.update(chunk)
    return digest.hexdigest()
