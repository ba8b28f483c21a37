"""What the sources of a user's own files share: finding the files, and obeying what their folder declares."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated

import pydantic

from beam_jobs import inputs
from beam_jobs.formats import archives
from beam_jobs.formats.tables import fold
from beam_jobs.source import ALL_SPLITS
from beam_jobs.sources import card_files, cards, layouts, leftovers, split_names, unread
from beam_jobs.sources.cards import Card
from beam_jobs.sources.listings import FETCH, Listed, Listing, is_metadata, one_of
from beam_jobs.sources.unread import LeavesOut
from beam_jobs.sources.wanted import KnowsSplits
from prebatch import storage
from prebatch.errors import InputError
from prebatch.storage import FileInfo

# YAML reads the name 1 as a number.
Name = Annotated[str, pydantic.Field(coerce_numbers_to_str=True, min_length=1)]

_FOLDERS_ABOVE = 2  # How far above an input on a disk its README may lie.


class OwnFiles(LeavesOut, KnowsSplits):
    """docs/input/folders.md describes the keys."""

    config: Name | None = None
    split: str | None = None
    split_names: dict[Name, str] = pydantic.Field(default_factory=dict)
    check_counts: bool = True

    def list_input(self, input: str, is_data: Callable[[str], bool], *, is_one_of_several: bool = False) -> Listing:
        """The files of `input` that `is_data` takes by their paths, and that the dataset's own notes leave."""
        root, named = inputs.root_of(input), storage.stat(storage.absolute(input))
        is_file, is_folder = bool(named and not named.is_folder), bool(named and named.is_folder)
        files = {inputs.relative(file.url, root): file for file in inputs.find_files(input, in_shards=False)}
        files, logs = (files, []) if is_file else leftovers.current(root, files, are_all=is_folder)
        card = _card_for(root, is_file=is_file)
        notes = {file.url for file in card.files} if card else set()
        data = {path: file for path, file in files.items() if is_file or (is_data(path) and file.url not in notes)}
        folder = split_names.folder_of_input(root) if is_one_of_several else ""
        if card and card.configs and is_folder and card.folder == root:
            listing = self._by_card(card, files, data)
        else:
            picked = card_files.of_some(card, self.config, root, data) if card and card.configs else None
            listing = picked or self._by_layout(root, files, data, card, is_folder=is_folder, folder=folder)
            listing.others = [Listed(file, path) for path, file in files.items() if path not in data]
        if folder:
            listing.files = [listed._replace(folder=folder) for listed in listing.files]
        listing.notes += [*logs, *(card.files if card and listing.has_card else ())]
        return listing

    def candidates(self, input: str) -> list[Listed]:
        """The files of `input`, of any kind, that its README does not leave out."""
        root = inputs.root_of(input)
        files = {inputs.relative(file.url, root): file for file in inputs.find_files(input, in_shards=False)}
        card = _card_for(root, is_file=False) if root == storage.absolute(input) else None
        if card and card.configs and card.folder == root:
            return self._by_card(card, files, {path for path in files if not unread.is_notice(path)}).files
        return [Listed(file, path) for path, file in leftovers.current(root, files, are_all=False)[0].items()]

    def with_options(self, listing: Listing) -> Listing:
        """`listing`, whose files and splits the recipe has chosen, with what a README says of how to read them."""
        card = _card_for(listing.root, is_file=False)
        files = {listed.name: listed.file for listed in listing.files}
        if not card or not (said := card_files.of_some(card, None, listing.root, files)):
            return listing
        options = {listed.name: listed.options for listed in said.files}
        return Listing(
            listing.root, [one._replace(options=options[one.name]) for one in listing.files], notes=card.files
        )

    def check_shards(self, input: str, listing: Listing) -> None:
        """Stops if there are shards among the files of `listing`, and they are not exactly one whole set."""
        shards = {
            one.file: one.name
            for one in listing.files
            if "-of-" in one.name and inputs.SHARD.fullmatch(storage.name(one.name))
        }
        if shards:
            inputs.find_files(input, shards.__contains__)
            if listing.root == storage.absolute(input) and not listing.card_info.counts:
                leftovers.refuse_two_sets(listing.root, shards.values())

    def own_names(self, *, has_card: bool = False) -> dict[str, str]:
        """The recipe's `split_names`, folded. Under a README, `eval` means what it means to `datasets`."""
        theirs = {"eval": "test"} if has_card else {}
        return theirs | {fold(name): split for name, split in self.split_names.items()}

    def renamed(self, declared: Collection[str]) -> dict[str, str]:
        """What each of the `declared` splits is built as. MMLU has both `dev` and `validation`, which stay apart."""
        usual = {name: split_names.WORDS.get(name, name) for name in declared}
        counts, own = collections.Counter(usual.values()), self.own_names()
        kept = {name: word if counts[word] == 1 else name for name, word in usual.items()}
        return {name: self.split or own.get(fold(name), kept[name]) for name in declared}

    def built_names(self, listings: Sequence[Listing]) -> dict[str, str]:
        """As `renamed`, for every split that `listings` declare, whether or not it is wanted."""
        declared = {listed.split for listing in listings for listed in listing.files if listed.split}
        return self.renamed(declared.union(*(listing.patterns for listing in listings)))

    def splits_of(
        self,
        listings: Sequence[Listing],
        files: Sequence[tuple[str | None, str]],
        by_name: Callable[[list[str], Mapping[str, str]], list[str]],
    ) -> list[str]:
        """Each file's split: the recipe's `split`, else the declared one, else what its name says.

        Args:
            listings: Those that the files come from.
            files: For each, the split that is declared, if any, and the path that may tell one.
            by_name: A rule of `split_names`, which is given the paths and the user's own names.
        """
        if self.split:
            return [self.split] * len(files)
        renamed, paths = self.built_names(listings), [path for split, path in files if not split]
        # Beside a declared file, as beside a training file, a name must tell.
        if 0 < len(paths) < len(files):
            paths.append(split_names.DEFAULT)
        told = iter(by_name(paths, self.own_names(has_card=any(listing.has_card for listing in listings))))
        return [renamed[split] if split else next(told) for split, _ in files]

    def counts_of(self, listings: Sequence[Listing], built: Collection[str]) -> dict[str, int]:
        """The rows that the READMEs give each wanted split. `built` are the splits that the files have."""
        counts = collections.Counter[str]()
        if self.check_counts and all(listing.card_info.counts for listing in listings):
            for listing in listings:
                for name, split in self.renamed({*listing.card_info.counts, *listing.patterns}).items():
                    counts[split] += listing.card_info.counts.get(name, 0)
        wanted = {split: count for split, count in counts.items() if count and self.wants(split)}
        if absent := wanted.keys() - set(built):
            raise InputError(
                f"The README of {listings[0].root} counts the rows of a split {min(absent)}, which has no files. "
                f"{FETCH} If the README is out of date, --set check_counts=false."
            )
        return wanted

    def total_of(self, listings: Sequence[Listing]) -> dict[str, int]:
        """In place of `counts_of`, where rows name their own splits: what the READMEs give all splits together."""
        are_counted = all(
            one.card_info.counts and one.card_info.counts.keys() >= one.patterns.keys() for one in listings
        )
        if self.splits or not (self.check_counts and are_counted):
            return {}
        return {ALL_SPLITS: sum(sum(listing.card_info.counts.values()) for listing in listings)}

    def _by_card(self, card: Card, files: Mapping[str, FileInfo], data: Collection[str]) -> Listing:
        configs = card_files.open_configs(card, data) if self.config is None else list(card.configs)
        name = one_of(card.folder, configs, self.config)
        config = card.configs[name]
        renamed = self.renamed(list(filter(None, config.patterns)))
        listing = card_files.of_config(card, name, files, lambda split: self.wants(renamed[split]))
        chosen = [listed for listed in listing.files if listed.name in data]
        listing.others = [listed for listed in listing.files if listed.name not in data]
        if not chosen:
            raise InputError(
                f"{card.files[0].url} lists files such as {listing.files[0].name}, which this recipe does not read. "
                "To read other files of the folder, name them with a glob."
            )
        card_files.refuse_shared(card, chosen, renamed)
        literals = {pattern for patterns in config.patterns.values() for pattern in patterns}
        lost = [one.member for one in listing.others if one.name in literals and not _goes_with_photos(one.name)]
        listing.warnings += self.leave_out(lost, "that the README lists", are_data=True)
        listing.others = [listed for listed in listing.others if listed.member not in lost]
        unsplit = [listed.name for listed in chosen if not listed.split and not listing.patterns]
        implied = layouts.of_shards(unsplit)
        if config.lists_files and not (self.split or self.split_names):
            media = [listed.name for listed in listing.others if not listed.split and unread.is_media(listed.name)]
            card_files.refuse_other_names(card, unsplit + media)
            implied = dict.fromkeys(unsplit, split_names.DEFAULT)
        listing.files = [listed._replace(split=listed.split or implied.get(listed.name)) for listed in chosen]
        return listing

    def _by_layout(
        self,
        root: str,
        files: Mapping[str, FileInfo],
        data: Collection[str],
        card: Card | None,
        *,
        is_folder: bool,
        folder: str,
    ) -> Listing:
        states = [path for path in files if layouts.is_state(path, files)] if is_folder else []
        configs = layouts.saved(root, states, files)
        if not any(path in data for paths in configs.values() for path in paths):
            states, configs = [], layouts.by_folder(list(data)) if is_folder else {"": layouts.of_shards(list(data))}
        name = one_of(root, list(configs), self.config)
        listing = Listing(root, [], notes=[files[path] for path in states])
        if states and (note := files.get(storage.join(name, "dataset_dict.json"))):
            for saved, built in self.renamed(layouts.saved_splits(note.url)).items():
                if storage.join(name, saved, "state.json") not in files and self.wants(built):
                    raise InputError(f"{note.url} lists the split {saved}, whose folder is missing. {FETCH}")
        is_covered = card is not None and card.folder == root and not card.configs
        if card and is_covered:
            card_info = card.info_of(name)
            listing.card_info = card_info if is_folder and not states else dataclasses.replace(card_info, counts={})
        # What was saved or written from a `train` split goes on saying so, in whichever folder it is put.
        is_overruled = bool(folder) and set(configs[name].values()) == {split_names.DEFAULT}
        for path, split in configs[name].items():
            listing.files.append(Listed(files[path], path, None if is_overruled else split, {} if is_covered else None))
        return listing


def _goes_with_photos(path: str) -> bool:
    """Metadata and the files that it names are listed together, and a recipe finds either through the other."""
    return unread.is_media(path) or archives.is_zip(path) or is_metadata(path)


def _card_for(root: str, *, is_file: bool) -> Card | None:
    """A store is asked about no more than the user has named, since their rights may end there."""
    if not storage.is_local(root):
        return None if is_file or root.startswith(("http://", "https://")) else cards.read(root)
    for _ in range(_FOLDERS_ABOVE + 1):
        if card := cards.read(root):
            return card
        root = storage.parent(root)
    return None
