"""Which rows of a global batch this process holds, and how they become a `jax.Array`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from prebatch.errors import UsageError
from prebatch.reader import hosts
from prebatch.reader.gather import Batch

if jax.__version_info__ < (0, 8):
    raise ImportError(
        f"prebatch.jax needs JAX 0.8 or later, and this is {jax.__version__}. Run `pip install -U jax`; "
        "or use ds.train, which works beside any version."
    )


class HostSlice(NamedTuple):
    """Slice `host_index` of `host_count` equal ones: what one reader can be asked for."""

    host_index: int
    host_count: int


def shares_of(blocks: Collection[int], count: int) -> list[HostSlice]:
    """Covers exactly these of `count` equal blocks, with shares as wide as they can be."""
    shares = []
    left = set(blocks)
    while left:
        first = min(left)
        width = next(
            width
            for width in range(len(left), 0, -1)
            if count % width == 0 and first % width == 0 and left.issuperset(range(first, first + width))
        )
        shares.append(HostSlice(first // width, count // width))
        left.difference_update(range(first, first + width))
    return shares


class Placement:
    """A sharding, applied to columns of any rank. Its first axis cuts the rows into `blocks`.

    Programs that JAX does not know to belong together each give `host_index` and `host_count`, and place only that
    slice of a global batch.
    """

    def __init__(
        self,
        sharding: jax.sharding.NamedSharding,
        host_index: int | None = None,
        host_count: int | None = None,
    ) -> None:
        if not isinstance(sharding, jax.sharding.NamedSharding):
            raise UsageError(
                f"sharding must be a NamedSharding, such as jax.NamedSharding(mesh, jax.P('data')), not {sharding!r}."
            )
        if not sharding.addressable_devices:
            raise UsageError(f"Process {jax.process_index()} has no device in the mesh, so it has no rows to read.")
        self._sharding = sharding
        self._x64 = jax.config.jax_enable_x64
        self._by_shape: dict[tuple[int, ...], jax.sharding.NamedSharding] = {}
        self.blocks = self._ways(sharding.spec[0]) if len(sharding.spec) else 1
        self.cuts_within_rows = any(self._ways(axes) > 1 for axes in tuple(sharding.spec)[1:])
        if (host_index, host_count) == (None, None):
            if jax.process_count() == 1:
                hosts.refuse_several_tasks()
            host_index, host_count = 0, 1
        self.host = HostSlice(*hosts.checked_host(host_index, host_count))
        held = self._sharding_for((self.blocks,)).addressable_devices_indices_map((self.blocks,))
        self.shares = shares_of({rows.start or 0 for (rows,) in held.values()}, self.blocks)

    def check_size(self, name: str, size: int) -> None:
        """Raises unless a global batch of this size can be placed."""
        slices = self.blocks * self.host.host_count
        if size % slices:
            raise UsageError(
                f"{name} {size} is global and must divide evenly into the {slices} slices "
                f"that {self._sharding.spec} cuts it into."
            )

    def in_global_batch(self, share: HostSlice) -> HostSlice:
        """What a reader is asked for."""
        index, count = self.host
        return HostSlice(index * share.host_count + share.host_index, count * share.host_count)

    def put(self, parts: Sequence[Batch]) -> dict[str, jax.Array]:
        """Starts the transfer of one batch, given the rows of each share."""
        with jax.enable_x64(self._x64):  # The caller may have set it for its own thread only.
            return {name: self._array([_narrowed(name, part[name]) for part in parts]) for name in parts[0]}

    def _array(self, parts: Sequence[np.ndarray]) -> jax.Array:
        total = len(parts[0]) * self.shares[0].host_count
        shape = (total, *parts[0].shape[1:])
        rows = total // self.blocks
        # Views, so that each device's bytes go straight from the reader's buffer.
        by_first_row = {
            share.host_index * len(part) + at: part[at : at + rows]
            for share, part in zip(self.shares, parts, strict=True)
            for at in range(0, len(part), rows)
        }
        return jax.make_array_from_callback(
            shape, self._sharding_for(shape), lambda index: by_first_row[index[0].start or 0][:, *index[1:]]
        )

    def _sharding_for(self, shape: tuple[int, ...]) -> jax.sharding.NamedSharding:
        """One spec serves all columns, so it leaves out the axes that a column lacks or that do not divide."""
        if shape not in self._by_shape:
            entries = zip(self._sharding.spec, shape, strict=False)
            spec = jax.sharding.PartitionSpec(*(None if size % self._ways(axes) else axes for axes, size in entries))
            self._by_shape[shape] = self._sharding.update(spec=spec)
        return self._by_shape[shape]

    def _ways(self, axes: str | tuple[str, ...] | None) -> int:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return int(np.prod([self._sharding.mesh.shape[name] for name in names]))


def _narrowed(name: str, values: np.ndarray) -> np.ndarray:
    """Without x64, JAX would wrap large integers around and say nothing."""
    narrow = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    if narrow is not values and values.dtype.kind in "iu" and (lost := values[narrow != values]).size:
        raise UsageError(
            f"Column {name!r} holds {lost[0]}, which does not fit JAX's {narrow.dtype}. "
            "Set JAX_ENABLE_X64=1, or leave the column out with columns=."
        )
    return narrow
