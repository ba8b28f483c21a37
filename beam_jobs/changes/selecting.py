"""`prebatch select`: shows only the rows that meet a condition, until another replaces it."""

from collections.abc import Sequence

from beam_jobs.changes import finishing, opening
from beam_jobs.changes.finishing import Outcome
from beam_jobs.changes.opening import Path
from beam_jobs.launch.executors import RunOptions
from prebatch.errors import UsageError
from prebatch.format.condition import Condition
from prebatch.format.splits import LABELLED_SUFFIX
from prebatch.table import select as selector


def select(
    dataset: Path,
    where: str | None,
    *,
    splits: Sequence[str] = (),
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    show_progress: bool = False,
) -> Outcome:
    """Stores a condition as a new version, as `prebatch select` does. Later changes keep to it.

    Args:
        dataset: The dataset's folder or URL.
        where: A condition over columns, which replaces any earlier one. None selects all rows again.
        splits: The splits that it is for; by default, all.
        runner_config: Where documents are packed anew: the name of a runner's settings, or a YAML file.
        beam_flags: Further flags for Beam.
        show_progress: Whether to show progress.

    Example:
        select("built", 'score >= 3 and lang == "en"', splits=["train"])
    """
    if where is not None:
        Condition(where)  # Refuses a misspelt one before the dataset is held.
    with opening.changing(dataset, RunOptions(runner_config, beam_flags, show_progress)) as change:
        named = [splits] if isinstance(splits, str) else list(splits)
        sources = change.sources_of(splits)
        if labelled := [name for name in named if name not in change.state.splits]:
            whole = labelled[0].removesuffix(LABELLED_SUFFIX)
            raise UsageError(
                f"{labelled[0]} shows the rows of {whole} that have a true label, so it has no condition of its own, "
                f"and nothing was changed. Select in both with --split {whole}, or choose its rows with "
                "`prebatch label` and --set labelled=FILE."
            )
        selector.set_condition(change, sources, where)
        return finishing.finish(change, {"command": "select", "where": where, "split": named})
