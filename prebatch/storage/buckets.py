"""What object stores have in common: flat keys that pass for folders, and uploads that appear whole."""

import abc
import contextlib
import fnmatch
import functools
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import BinaryIO, Generic, NamedTuple, TypeVar

from prebatch import threads
from prebatch.iterables import batched
from prebatch.storage import patterns, session
from prebatch.storage.accounts import A, Accounts
from prebatch.storage.base import FileInfo
from prebatch.storage.failures import (
    AccessError,
    Conflict,
    OutageError,
    SignInError,
    StoreError,
    TransientError,
    UnsupportedError,
)
from prebatch.storage.http import HttpFiles
from prebatch.storage.replies import Reply

T = TypeVar("T")

MARK = "prebatch-writer"  # The metadata by which a writer knows its own object.

_UPLOAD_TIMEOUTS = 12  # An upload's reply comes only once the store has put it all together.
_MAX_ANSWER_BYTES = 64 << 20  # A page of a thousand of the longest names is a tenth of it.
_REQUESTS_AT_ONCE = 8
_PAGE_FILES = 1000
_MOST_FOLDERS_APART = 64  # Past this, one listing of them all takes fewer requests than one for each.
_MARKS_KEPT = 32

_honouring: set[tuple[object, ...]] = set()  # The buckets that were seen to honour conditions.


class Version(NamedTuple):
    """An object as it is now."""

    file: FileInfo
    tag: str
    marks: list[str]  # Of its writer, and of those whose conditional writes led to it. The latest is first.


class Page(NamedTuple):
    files: list[FileInfo]
    folders: list[str]  # With their last slash. A recursive listing has none.
    next_token: str | None


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def exchange(
    method: str, address: str, headers: Mapping[str, str], body: bytes, ca_bundle: str | None
) -> tuple[Reply, bytes]:
    """Carries a request of a store's own client, whose connections have no deadline for a reply, nor a bound on it."""
    current = session.current()
    timeout = current.policy.timeout
    headers = {**headers, "Accept-Encoding": "identity"}
    if method in ("PUT", "POST"):
        timeout *= _UPLOAD_TIMEOUTS
        headers["Content-Length"] = str(len(body))
    with current.connections().send(method, address, headers, body, timeout, ca_bundle) as reply:
        data = reply.read(_MAX_ANSWER_BYTES + 1)
    if len(data) > _MAX_ANSWER_BYTES:
        raise TransientError(f"the reply goes on past {_MAX_ANSWER_BYTES:,} bytes")
    return reply, data


def retried(url: str, request: Callable[[], T]) -> T:
    return session.current().retry(url, request)


class BucketFiles(HttpFiles, abc.ABC, Generic[A]):
    """Each abstract method but `upload` makes one try."""

    accounts: Accounts[A]
    bulk_size: int
    conditions: str  # What the protocol calls them.

    @abc.abstractmethod
    def translated(self, url: str, error: Exception) -> Exception:
        """What an error of the store's library means to a caller. Any other comes back as it is."""

    @abc.abstractmethod
    def describe(self, url: str) -> Version: ...

    @abc.abstractmethod
    def list_page(self, prefix: str, recursive: bool, token: str | None, limit: int) -> Page: ...

    @abc.abstractmethod
    def upload(self, url: str, file: BinaryIO, size: int) -> None: ...

    @abc.abstractmethod
    def upload_if(self, url: str, data: bytes, tag: str | None, marks: list[str]) -> None:
        """Raises `FileExistsError` or `FileNotFoundError` if the object has another tag."""

    @abc.abstractmethod
    def delete(self, url: str) -> None: ...

    @abc.abstractmethod
    def delete_together(self, urls: list[str]) -> bool:
        """Whether all are gone."""

    def signed_in(self, url: str, request: Callable[[A], T]) -> T:
        """Makes one try with the current credentials."""
        account = None
        try:
            account = self.accounts.current()
            return request(account)
        except Exception as error:
            failure = self.translated(url, error)
            if account and isinstance(failure, AccessError | SignInError):
                failure = self.accounts.after_refusal(account, failure)
            raise failure from None

    def get(self, url: str, headers: Mapping[str, str]) -> Reply:
        return self.signed_in(url, lambda account: self.get_from(account.locate(url), url, headers))

    def stat(self, url: str) -> FileInfo | None:
        with contextlib.suppress(FileNotFoundError):
            if bucket_and_key(url)[1]:
                return retried(url, lambda: self.describe(url)).file
        with contextlib.suppress(FileNotFoundError):
            if any(retried(url, lambda: self.list_page(url.rstrip("/") + "/", True, None, 1))):
                return FileInfo(url, 0, 0, is_folder=True)
        return None

    def walk(self, url: str, depth: int | None) -> Iterator[FileInfo]:
        if depth == 0:
            return
        prefix = url.rstrip("/") + "/"
        # Only one level is listed by itself: a request for each of a thousand class folders would be slower.
        for page in self._pages(prefix, recursive=depth != 1):
            yield from _shown(page.files, prefix, depth)

    def candidates(self, folder: str, pattern: list[str]) -> Iterator[FileInfo]:
        """Lists the names that start as the pattern does. Past one page, it enters only the folders that match."""
        root = folder.rstrip("/") + "/"
        levels = patterns.single_levels(pattern)
        prefix = root + patterns.literal_start("/".join(pattern))
        for page in self._pages(prefix, recursive=True):
            if page.next_token and levels:  # So this is the first.
                yield from _shown(self._matching(root, levels), root, None)
                return
            yield from _shown(page.files, root, None)

    def _matching(self, folder: str, levels: list[str]) -> list[FileInfo]:
        """`levels` has a pattern for the names at each of the first depths below the folder."""
        if not levels:
            return self._all_files(folder)
        files, inner = [], []
        for page in self._pages(folder + patterns.literal_start(levels[0]), recursive=False):
            files += page.files
            inner += [url for url in page.folders if fnmatch.fnmatchcase(url[len(folder) : -1], levels[0])]
        inner = [url for url in dict.fromkeys(inner) if not url[len(folder) :].startswith(".")]
        if len(inner) > _MOST_FOLDERS_APART:
            deeper = self._all_files(os.path.commonprefix(inner))  # noqa: RUF071
            return files + [file for file in deeper if "/" in file.url[len(folder) :]]
        for more in threads.mapped(lambda url: self._matching(url, levels[1:]), inner, _REQUESTS_AT_ONCE):
            files += more
        return files

    def _all_files(self, prefix: str) -> list[FileInfo]:
        return [file for page in self._pages(prefix, recursive=True) for file in page.files]

    @contextlib.contextmanager
    def writing(self, url: str, durable: bool) -> Iterator[BinaryIO]:
        """Goes through a nameless local file, so that a failed upload can start again and a crash leaves nothing."""
        with tempfile.TemporaryFile() as spool:
            with open(spool.fileno(), "wb", closefd=False) as file:  # The caller may close it.
                yield file
            self.upload(url, spool, spool.seek(0, 2))

    def read_tagged(self, url: str) -> tuple[bytes, str] | None:
        before = self.version(url)
        while before:
            try:
                data = self.read(url, 0, None)
            except FileNotFoundError:
                return None
            after = self.version(url)
            if after and after.tag == before.tag:
                return data, after.tag
            before = after
        return None

    def replace_if(self, url: str, data: bytes, tag: str | None) -> None:
        """A try whose reply is lost makes the next one fail, so the object carries the marks of its writers."""
        self._check_conditional_writes(posixpath.dirname(url))
        before = self.version(url) if tag else None
        if (before.tag if before else None) != tag:
            raise Conflict(url)
        marks = [os.urandom(8).hex(), *(before.marks if before else [])][:_MARKS_KEPT]
        try:
            retried(url, lambda: self.upload_if(url, data, tag, marks))
        except (FileExistsError, FileNotFoundError) as error:
            after = self.version(url)
            if after and marks[0] in after.marks:
                return
            if after and not after.marks and after.tag != tag and self.read(url, 0, None) == data:
                return  # The store keeps no metadata.
            if tag is None and isinstance(error, FileNotFoundError):  # No such bucket.
                raise
            raise Conflict(url) from None

    def _check_conditional_writes(self, folder: str) -> None:
        """Makes writes that must be refused, in a hidden folder, which no listing shows."""
        key = session.current().environment, *folder.split("/")[:3]
        if key in _honouring:
            return
        probe = f"{folder}/.prebatch-probe/{os.urandom(8).hex()}"
        if not self.honours_conditions(probe):
            raise UnsupportedError(
                f"The store of {folder} ignores or rejects conditional writes ({self.conditions}), so two writers "
                "could destroy a dataset there. Upgrade the store, or write to a local folder and copy that."
            )
        _honouring.add(key)

    @abc.abstractmethod
    def honours_conditions(self, probe: str) -> bool:
        """Tries them on a free name, and leaves it free."""

    def refuses(self, url: str, tag: str | None) -> bool:
        try:
            retried(url, lambda: self.upload_if(url, b"", tag, []))
        except FileExistsError:
            return True
        except UnsupportedError:
            pass
        return False

    def version(self, url: str) -> Version | None:
        try:
            return retried(url, lambda: self.describe(url))
        except FileNotFoundError:
            return None

    def remove(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            retried(url, lambda: self.delete(url))

    def remove_all(self, urls: Iterable[str]) -> None:
        for _ in threads.mapped(self._remove_group, batched(urls, self.bulk_size), _REQUESTS_AT_ONCE):
            pass

    def _remove_group(self, urls: list[str]) -> None:
        """What a bulk call leaves is deleted file by file: some stores have none, and the error then names its file."""
        try:
            if len(urls) > 1 and retried(urls[0], lambda: self.delete_together(urls)):
                return
        except OutageError:
            raise
        except (StoreError, FileNotFoundError):
            pass
        for url in urls:
            self.remove(url)

    def _pages(self, prefix: str, recursive: bool) -> Iterator[Page]:
        token, seen = None, set()
        while True:
            try:
                page = retried(prefix, functools.partial(self.list_page, prefix, recursive, token, _PAGE_FILES))
            except FileNotFoundError:
                if token is None:
                    return
                raise
            yield page
            if not (token := page.next_token):
                return
            if token in seen:
                raise StoreError(f"The listing of {prefix} goes round in a loop. Check the store's address.")
            seen.add(token)


def _shown(files: Iterable[FileInfo], root: str, depth: int | None) -> Iterator[FileInfo]:
    """Those that a walk of a disk would give."""
    for file in files:
        *folders, name = file.url[len(root) :].split("/")
        is_hidden = any(folder.startswith(".") for folder in folders)
        if name and not is_hidden and (depth is None or len(folders) < depth):  # No name: a folder marker.
            yield file
