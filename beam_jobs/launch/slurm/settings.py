"""What a runner config asks of Slurm."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import pydantic
import yaml

from beam_jobs.recipe import yaml_files
from beam_jobs.recipe.settings import Settings
from prebatch.errors import UsageError, unknown

# These go into a batch script, where a line break would start a command.
_Line = Annotated[str, pydantic.Field(pattern=r"^[^\x00-\x1f]+$", coerce_numbers_to_str=True)]
_Time = Annotated[str, pydantic.Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$", coerce_numbers_to_str=True)]
_Memory = Annotated[str, pydantic.Field(pattern=r"^\d+([KMGTkmgt][Bb]?)?$", coerce_numbers_to_str=True)]
_Gpus = Annotated[str, pydantic.Field(pattern=r"^([\w.-]+:)?\d+$", coerce_numbers_to_str=True)]
_OptionName = Annotated[str, pydantic.Field(pattern=r"^[a-z][a-z_-]*$")]

_OWN_OPTIONS = {"array", "job-name", "output", "error", "wait", "wrap", "nodes", "ntasks", "chdir", "clusters"}


class SlurmSettings(Settings):
    """The keys of a config with `runner: slurm`. For one that is None, the cluster's default holds."""

    partition: _Line | None = None
    account: _Line | None = None
    time: _Time | None = None
    cpus: pydantic.PositiveInt = 1
    memory: _Memory | None = None
    gpus: _Gpus | None = None
    gpu_partition: _Line | None = None
    max_running: pydantic.PositiveInt = 64
    folder: Annotated[_Line, pydantic.Field(pattern=r"^[^%\x00-\x1f]+$")] = ".prebatch-slurm"
    setup: list[str] = []
    sbatch: dict[_OptionName, pydantic.StrictBool | _Line] = {}

    @property
    def absolute_folder(self) -> str:
        return os.path.abspath(os.path.expanduser(self.folder))

    def uses_gpus(self, runs_model: bool) -> bool:
        """Only the phases that run a model get any."""
        return runs_model and self.gpus not in (None, "0")

    def for_submitit(self, runs_model: bool) -> dict[str, Any]:
        uses_gpus = self.uses_gpus(runs_model)
        return {
            "partition": self.gpu_partition if uses_gpus and self.gpu_partition else self.partition,
            "account": self.account,
            "time": self.time,
            "cpus_per_task": self.cpus,
            "mem": self.memory,
            "gres": f"gpu:{self.gpus}" if uses_gpus else None,
            "setup": self.setup,
            "additional_parameters": {name: value for name, value in self.sbatch.items() if value is not False},
        }


def read(text: str, where: str, flags: Sequence[str]) -> SlurmSettings | None:
    """The settings in a runner config's `text`, under the `flags` after `--`. None if the config is one for Beam."""
    values = yaml_files.read_mapping(text, where)
    if str(values.pop("runner", "")).lower() != "slurm":
        return None
    if isinstance(values.get("time"), int):  # YAML takes 2:00:00 for a number in base 60.
        values["time"] = yaml.load(text, yaml.BaseLoader)["time"]
    values = {key: value for key, value in (values | _overrides(flags)).items() if value is not None}
    for key in values:
        if key not in SlurmSettings.model_fields:
            raise unknown("Slurm setting", str(key), SlurmSettings.model_fields)
    try:
        settings = SlurmSettings(**values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        setting = first["loc"][0]
        value = first["input"]
        raise UsageError(
            f"The Slurm setting `{setting}` cannot be {value!r}. runner_configs/slurm.yaml shows what each one takes."
        ) from None
    if taken := _OWN_OPTIONS & {name.replace("_", "-") for name in settings.sbatch}:
        raise UsageError(f"prebatch needs sbatch's option {min(taken)} for itself. Take it out of `sbatch` in {where}.")
    return settings


def _overrides(flags: Sequence[str]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for flag in flags:
        name, equals, value = flag.removeprefix("--").partition("=")
        if not (flag.startswith("--") and equals):
            raise UsageError(f"Write each Slurm setting after `--` as --NAME=VALUE, not as {flag!r}.")
        if name in ("setup", "sbatch"):
            overrides[name] = yaml_files.parse(value, flag)
        else:
            overrides[name.replace("-", "_")] = value
    return overrides
