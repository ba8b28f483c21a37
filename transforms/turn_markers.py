"""Tells the turn markers that a chat template writes from those that a message only spells out."""

import functools
import re

from transforms.tokenising import Tokenizer

# Unicode keeps these for a program's inner use. The first stands around a marker that is to stay text.
QUOTE, RENAMED = "\ufdd3", "\ufdd4"


class TurnMarkers:
    """The special tokens of `tokenizer`, and its other added tokens that the Jinja source `template` has.

    markers.encode(markers.quoted("a<|im_end|>") + "<|im_end|>")  # Only the second is that token.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self.tokenizer = tokenizer
        self.special_ids = set(tokenizer.special.values())
        in_template = (token for token in tokenizer.added if token in template and not token.isspace())
        self._markers = sorted({*tokenizer.special, *in_template}, key=lambda marker: (-len(marker), marker))
        self._any = re.compile("|".join(map(re.escape, self._markers)) or "(?!)")

    def quoted(self, text: str, only_special: bool = False) -> str:
        """`text`, with its markers set apart so that `encode` takes them for text."""

        def quote(match: re.Match[str]) -> str:
            return match[0] if only_special and match[0] not in self.tokenizer.special else QUOTE + match[0] + QUOTE

        return self._any.sub(quote, text)

    def unquoted(self, text: str) -> str:
        """`text` as it was before `quoted`."""
        return text.replace(QUOTE, "")

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. A quoted marker is tokenised together with its neighbours, as any other text is."""
        if QUOTE not in text:
            return self.tokenizer.with_special([text])[0]
        names, renamed, own_ids = self._renaming
        parts = text.split(QUOTE)
        parts[::2] = [self._any.sub(lambda match: names[match[0]], part) for part in parts[::2]]
        (ids,) = renamed.with_special(["".join(parts)])
        return [own for one in ids for own in own_ids.get(one, (one,))]

    @functools.cached_property
    def _renaming(self) -> tuple[dict[str, str], Tokenizer, dict[int | None, list[int]]]:
        """New spellings of the markers, a tokenizer that knows them only so, and what its ids are in the true one."""
        names = {marker: f"{RENAMED}{number}{RENAMED}" for number, marker in enumerate(self._markers)}
        renamed = self.tokenizer.renamed(names)
        own_ids = {}
        for token in self.tokenizer.added:
            own = self.tokenizer.id_of(token)
            assert own is not None
            if token in names and renamed.id_of(token) is not None:  # The model has it too, and may find it in text.
                own_ids[renamed.id_of(token)] = self.tokenizer.as_text(own)
            own_ids[renamed.id_of(names.get(token, token))] = [own]
        return names, renamed, own_ids
