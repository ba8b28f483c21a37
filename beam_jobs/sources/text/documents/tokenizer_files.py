"""Finds a tokenizer and the files beside it, on the Hugging Face Hub or at a path."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import xxhash

from beam_jobs.recipe.settings import HUB, FoundFile
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

TOKENIZER, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
MAX_BYTES = 256 << 20

_PINNED = re.compile(r".+@[0-9a-f]{40}")


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    tokenizer: bytes
    config: dict[str, Any]
    template: str | None
    checksum: str  # Of them all.
    watched: list[FileInfo]  # None of the Hub's, whose commit never changes.

    def token(self, name: str) -> str | None:
        """A token that the configuration names, such as `eos_token`."""
        value = self.config.get(name)
        value = value.get("content") if isinstance(value, dict) else value
        return value if isinstance(value, str) else None

    def chat_template(self) -> str | None:
        given = self.template or self.config.get("chat_template")
        if isinstance(given, list):
            return next((one.get("template") for one in given if one.get("name") == "default"), None)
        return given


def pinned(name: str) -> str:
    """A path in full, or a name on the Hub with its commit, so that all workers and later builds load the same."""
    if name.startswith(HUB):
        if _PINNED.fullmatch(name):
            return name
        return f"{name.partition('@')[0]}@{os.path.basename(os.path.dirname(_download(name, [TOKENIZER])[TOKENIZER]))}"
    if storage.stat(url := storage.absolute(name)) is None:
        raise ValueError(f"{url} does not exist. Give a {TOKENIZER}, or a name on the Hub such as hf://owner/model")
    return FoundFile(url)


def read(location: str) -> TokenizerFiles:
    if location.startswith(HUB):
        urls = _download(location, [TOKENIZER, CONFIG, TEMPLATE])
    else:
        is_folder = bool((found := storage.stat(location)) and found.is_folder)
        folder = location if is_folder else storage.parent(location)
        urls = {name: storage.join(folder, name) for name in (TOKENIZER, CONFIG, TEMPLATE)}
        urls |= {} if is_folder else {TOKENIZER: location}
    files = {name: file for name, url in urls.items() if (file := storage.stat(url))}
    if TOKENIZER not in files:
        raise InputError(f"{location} has no {TOKENIZER}. `save_pretrained` of a fast tokenizer writes one.")
    texts = {name: read_text(file) for name, file in files.items()}
    try:
        config = dict(json.loads(texts.get(CONFIG, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{files[CONFIG].url} is not a JSON object: {error}.") from None
    checksum = xxhash.xxh3_128_hexdigest("\0".join(texts.values()).encode())
    watched = [] if location.startswith(HUB) else list(files.values())
    return TokenizerFiles(texts[TOKENIZER].encode(), config, texts.get(TEMPLATE), checksum, watched)


def read_text(file: FileInfo) -> str:
    if file.size > MAX_BYTES:
        raise InputError(f"{file.url} is over the limit of {MAX_BYTES >> 20} MB for a tokenizer's file.")
    try:
        return storage.read(file.url).decode("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{file.url} is not UTF-8 text, as a {TOKENIZER} and a chat template are.") from None


def _download(location: str, names: Sequence[str]) -> dict[str, str]:
    """The paths of those files that the model has. It must have a tokenizer."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    model, _, revision = location.removeprefix(HUB).partition("@")
    paths = {}
    for name in names:
        try:
            paths[name] = huggingface_hub.hf_hub_download(model, name, revision=revision or None)
        except Exception as error:  # The client's own errors and its HTTP library's share no base class.
            if name == TOKENIZER or not isinstance(error, EntryNotFoundError):
                reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
                raise InputError(
                    f"Cannot download {name} of {location}: {reason}. Check the name and the network."
                ) from None
    return paths
