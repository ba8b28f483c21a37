"""The errors that users are meant to read."""

import difflib
import os
import sysconfig
import traceback
from collections.abc import Iterable


class PrebatchError(Exception):
    """A problem that the user can fix. The message says what is wrong, where, and what to do."""


class UsageError(PrebatchError, ValueError):
    """A bad argument, recipe key or op string."""


class CorruptDataError(PrebatchError):
    """A file of a built dataset is missing or damaged."""


class NoDatasetError(CorruptDataError, FileNotFoundError):
    """A folder has no manifest: nothing was built there, or the build has not finished."""


class InputError(PrebatchError):
    """Raw input that no build can use, such as an archive that was cut short."""


class BadRecordError(PrebatchError):
    """One record cannot be decoded. The build quarantines it and goes on, up to `max_bad`."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a misspelt name, offering the nearest valid one."""
    names = sorted(valid)
    by_lower_case = {option.lower(): option for option in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        return UsageError(f"Unknown {kind} {name!r}. Did you mean {by_lower_case[nearest[0]]!r}?")
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return UsageError(f"Unknown {kind} {name!r}. Choose from: {listed or '(none)'}.")


def describe(error: BaseException) -> str:
    """The cause in a line or two. For an error that is not ours, such as a plug-in's, it says where it arose."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("At record")]
    if isinstance(error, PrebatchError):
        text = str(error)
    elif isinstance(error, OSError) and error.errno:
        text = f"{os.strerror(error.errno)}{f': {error.filename}' if error.filename else ''}."
    else:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
        own = [frame for frame in frames if os.path.isabs(frame.filename) and not frame.filename.startswith(libraries)]
        where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in (own or frames)[-1:])
        text = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{where}."
    return " ".join([text, *notes])
