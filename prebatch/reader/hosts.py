"""Checks how a global batch is shared between hosts and devices."""

import operator
import sys
import warnings
from typing import Any

from prebatch.errors import UsageError
from prebatch.format.order import Lanes


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be a whole number, not {value!r}.") from None
    if minimum is not None and number < minimum:
        raise UsageError(f"{name} must be at least {minimum}, not {number}.")
    return number


def layout_for(batch_size: int, stored_batch: int, host_index: int | None, host_count: int | None) -> Lanes:
    if host_index is None and host_count is None:
        _refuse_several_jax_processes()
        host_index, host_count = 0, 1
    elif host_index is None and host_count == 1:
        host_index = 0
    elif host_index is None or host_count is None:
        raise UsageError("Pass both host_index and host_count, or neither.")
    batch_size = whole_number("batch_size", batch_size, 1)
    host_count = whole_number("host_count", host_count, 1)
    host_index = whole_number("host_index", host_index, 0)
    if host_index >= host_count:
        raise UsageError(f"host_index {host_index} is out of range for host_count {host_count}.")
    if batch_size % host_count:
        raise UsageError(f"batch_size {batch_size} is global and must divide evenly among {host_count} hosts.")
    return Lanes(batch_size, stored_batch, host_index, host_count)


def batch_shape(layout: Lanes, devices: int | None) -> tuple[int, ...]:
    if devices is None:
        return (layout.host_rows,)
    devices = whole_number("devices", devices, 1)
    if layout.host_rows % devices:
        raise UsageError(f"This host's {layout.host_rows} rows must divide evenly among {devices} devices.")
    return devices, layout.host_rows // devices


def warn_of_shared_lanes(layout: Lanes) -> None:
    edges = layout.host_lane_edges()
    if (excess := (edges[-1] - edges[0]) / layout.host_rows) > 1:
        warnings.warn(
            f"This host shares a lane with another and reads about {excess:.2g} times the bytes that it needs. "
            f"Make its {layout.host_rows} rows a multiple of stored_batch ({layout.stored_batch}), or build "
            "with a smaller stored_batch.",
            stacklevel=3,
        )


def _refuse_several_jax_processes() -> None:
    """Every process would otherwise train on the same rows, and nothing would look wrong."""
    jax, bridge = sys.modules.get("jax"), sys.modules.get("jax._src.xla_bridge")
    if jax is None:
        return
    # Asking an idle JAX would start it and take the accelerator, and TensorFlow imports JAX wherever it is installed.
    is_running = jax.distributed.is_initialized() or getattr(bridge, "backends_are_initialized", lambda: True)()
    if is_running and jax.process_count() > 1:
        raise UsageError(
            f"JAX runs {jax.process_count()} processes. Pass host_index=jax.process_index() and "
            "host_count=jax.process_count(); or host_index=0 and host_count=1 to read everything on each."
        )
