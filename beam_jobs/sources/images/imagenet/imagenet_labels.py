"""ImageNet's validation labels, in each of their three forms, as class names by image number."""

import io
import posixpath
import re
from collections.abc import Collection, Mapping

from beam_jobs.formats import archives, keylists
from beam_jobs.formats.tables import open_table
from beam_jobs.sources.images.imagenet.wnids import WNID
from prebatch.errors import InputError

GROUND_TRUTH = "ilsvrc2012_validation_ground_truth.txt"
META = "meta.mat"
SOLUTION = "loc_val_solution.csv"

_OFFICIAL_NUMBER = re.compile(r"ILSVRC\d+_val_(\d+)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(\d+)(\.[A-Za-z]+)?$")
_MAX_DEVKIT_FILE_BYTES = 64 << 20


def image_number(name: str) -> int | None:
    """293 for `ILSVRC2012_val_00000293.JPEG`, whatever follows it. In other names, the number that ends them."""
    base = posixpath.basename(name)
    match = _OFFICIAL_NUMBER.match(base) or _LAST_NUMBER.search(base)
    return int(match[1]) if match else None


def devkit_files(url: str) -> dict[str, bytes]:
    """The two files that matter in the devkit's archive, by lower-case base name."""
    named = ((posixpath.basename(name).lower(), content) for name, content in archives.entries(url))
    return {name: content.read(_MAX_DEVKIT_FILE_BYTES) for name, content in named if name in (GROUND_TRUTH, META)}


def from_devkit(files: Mapping[str, bytes], where: str) -> dict[int, str]:
    """The devkit numbers classes in an order of its own, so the way to a label leads through the wnid."""
    import scipy.io

    if missing := {GROUND_TRUTH, META} - files.keys():
        raise InputError(f"The devkit {where} lacks {min(missing)}. Fetch ILSVRC2012_devkit_t12.tar.gz.")
    try:
        synsets = scipy.io.loadmat(io.BytesIO(files[META]), squeeze_me=True)["synsets"].reshape(-1)
        wnids = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets}
        return {number: wnids[int(id)] for number, id in enumerate(files[GROUND_TRUTH].split(), 1)}
    except Exception as error:  # SciPy raises many kinds for a damaged file.
        raise InputError(f"The devkit {where} is damaged ({error!r}). Fetch it again.") from None


def from_solution(url: str) -> dict[int, str]:
    """Kaggle's table, whose rows come in any order."""
    labels: dict[int, str] = {}
    columns = ["ImageId", "PredictionString"]
    for batch in open_table(url, columns).batches(columns):
        names, answers = (batch.words(column).to_pylist() for column in columns)
        batch.raise_first_problem()
        for name, answer in zip(names, answers, strict=True):
            number, wnid = image_number(name), WNID.match(answer)
            if number is None or wnid is None:
                raise InputError(f"{url}: expected a numbered image and a wnid, not {name!r} and {answer[:40]!r}.")
            if labels.setdefault(number, wnid[0]) != wnid[0]:
                raise InputError(f"{url} gives {name} two classes, {labels[number]} and {wnid[0]}.")
    return labels


def from_list(url: str, known_classes: Collection[str], last_image: int) -> dict[int, str]:
    """One class name a line, where line k is image k."""
    lines = keylists.lines(keylists.read_text(url).rstrip())
    for number, name in enumerate(lines, 1):
        if name and name not in known_classes and not WNID.fullmatch(name):
            advice = " For the devkit's numbers, put the devkit itself in the input folder." * name.isdigit()
            raise InputError(f"{url}, line {number}: {name[:60]!r} is not a wnid or a known class.{advice}")
    names = list(filter(None, lines))
    if len(names) < len(lines) and len(names) != last_image:
        raise InputError(f"{url}, line {lines.index('') + 1} is blank, so the lines after it may be out of step.")
    return dict(enumerate(names, 1))
