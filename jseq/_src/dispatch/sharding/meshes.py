"""Finds a mesh for the shardings that XLA has chosen, which name no axes."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jseq._src.core.checks import Shape

# For each of an array's axes, the mesh's that split it, major first.
Names = list[tuple[str, ...]]


def nearest_mesh(devices: Sequence[Any], arrays: Sequence[Any]) -> tuple[Mesh, list[Names]]:
    """The mesh that describes the most arrays, and their specs. If one is off, XLA moves the data.

    Its sizes are primes, since XLA may split an array over a part of one of the user's axes.
    """

    def fit(sizes: Shape) -> tuple[int, Mesh, list[Names]]:
        mesh = Mesh(np.reshape(devices, sizes), tuple(f"jseq{n}" for n in range(len(sizes))))
        specs = [_nearest_spec(a, mesh) for a in arrays]
        exact = sum(
            _parts(a.sharding, a.ndim) == _parts(NamedSharding(mesh, jax.P(*spec)), a.ndim)
            for a, spec in zip(arrays, specs, strict=True)
            if a.sharding is not None
        )
        return exact, mesh, specs

    return max(map(fit, _orders_of_primes(len(devices))), key=lambda found: found[0])[1:]


def _orders_of_primes(number: int) -> Iterator[Shape]:
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0 and all(factor % n for n in range(2, factor)):
            yield from ((factor, *rest) for rest in _orders_of_primes(number // factor))


def _nearest_spec(array: Any, mesh: Mesh) -> Names:
    spec: list[list[tuple[int, str]]] = [[] for _ in array.shape]
    if array.sharding is not None:
        parts = _parts(array.sharding, array.ndim)
        for n, name in enumerate(mesh.axis_names):
            neighbour = mesh.devices[tuple(int(k == n) for k in range(mesh.devices.ndim))]
            moved = [(axis, part.start) for axis, part in enumerate(parts[neighbour]) if part.start]
            for axis, start in moved[:1]:
                spec[axis].append((-start, name))
    return [tuple(name for _, name in sorted(names)) for names in spec]


def _parts(sharding: Any, rank: int) -> Any:
    """Each device's slices of an array that divides evenly."""
    return sharding.devices_indices_map((sharding.num_devices,) * rank)
