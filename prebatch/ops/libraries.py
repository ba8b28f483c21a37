"""Finds the array library that a batch is in. None is imported unless the caller has done so."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from prebatch.ops.backends import NUMPY, ArrayBackend
from prebatch.ops.base import Batch


def run_in_its_library(run: Callable[[Batch], Batch], batch: Batch) -> Batch:
    """PyTorch's tensors must first be made to behave like arrays."""
    torch = sys.modules.get("torch")
    tensors = [values for values in batch.values() if torch and isinstance(values, torch.Tensor)]
    if not tensors:
        return run(batch)
    from prebatch.ops.backend_torch import on_tensors

    return on_tensors(run, batch, max(tensors, key=lambda tensor: tensor.numel()).device)


def backend_of(arrays: Iterable[Any]) -> ArrayBackend:
    jax = sys.modules.get("jax")
    torch_arrays = sys.modules.get("prebatch.ops.torch_arrays")
    for array in arrays:
        if jax and isinstance(array, jax.Array):
            from prebatch.ops.backend_jax import JAX

            return JAX
        if torch_arrays and isinstance(array, torch_arrays.Tensor):
            from prebatch.ops.backend_torch import TorchBackend

            return TorchBackend(array.device)
    return NUMPY
