"""How a pass is split between devices: by an ensemble's members and by rows, and no other way."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding

from jseq._src.backends.interface import Job, Wanted, selected
from jseq._src.core.checks import Shape
from jseq._src.core.dtypes import HALF
from jseq._src.core.operands import Operands
from jseq._src.jax_utils.sharded_types import explicit_mesh_of, names_in

# For each axis of an array, its place in `(*members, *batch)`, or None if it is never split.
Places = tuple[int | None, ...]
# For each place, the axes of a mesh that it is split over, major first.
Split = Sequence[tuple[Any, ...]]


def weights_in(trees: Iterable[Any]) -> list[Any]:
    """The leaves that have no rows."""
    return jax.tree.leaves([tree.weights for tree in trees if isinstance(tree, Operands)])


def places_of(
    trees: Sequence[Any], shapes: Sequence[Shape], members: Shape, batch: Shape
) -> list[Places]:
    """The `Places` of each leaf of `trees`, which are a pass's operands or its results."""
    weights = weights_in(jax.tree.unflatten(jax.tree.structure(trees), range(len(shapes))))

    def places(number: int, shape: Shape) -> Places:
        own = [n if shape[n] == size else None for n, size in enumerate(members)]
        if number not in weights:  # The batch follows the axis of time, or of directions.
            own += [None, *range(len(members), len(members) + len(batch))]
        return *own, *[None] * (len(shape) - len(own))

    return [places(*pair) for pair in enumerate(shapes)]


def split_like(specs: Iterable[Sequence[Any]], places: Iterable[Places], count: int) -> Split:
    """Each place is split as in the first array that splits it over axes that are still free."""
    split: list[tuple[Any, ...]] = [()] * count
    entries = [pair for both in zip(places, specs, strict=True) for pair in zip(*both, strict=True)]
    for place in range(count):
        taken = {name for names in split for name in names}
        offers = (names_in(entry) for at, entry in entries if at == place)
        split[place] = next((names for names in offers if names and taken.isdisjoint(names)), ())
    return split


def spec_of(places: Places, split: Split) -> jax.P:
    return jax.P(*(None if place is None else split[place] or None for place in places))


def explicit_shardings(
    operands: Sequence[Any], members: Shape, wanted: Any, shapes: Sequence[Shape]
) -> list[Any]:
    """The shardings in the types of a pass's results, given those of its operands.

    Members and rows are split as in any operand. A gradient is otherwise sharded as its array is,
    and a final state's features as the first state's are.
    """
    avals, layer = jax.tree.leaves(operands), operands[0]
    if not (mesh := explicit_mesh_of(avals)):
        return [layer.first_x.sharding.update(spec=jax.P(*[None] * len(s))) for s in shapes]
    batch = layer.first_x.shape[len(members) + 1 : -1]
    places = places_of(operands, [a.shape for a in avals], members, batch)
    split = split_like([a.sharding.spec for a in avals], places, len(members) + len(batch))
    if is_gradient := isinstance(wanted, Operands):
        models = selected(wanted, layer)
    else:
        models = wanted._replace(state=selected(wanted.state, layer.state))

    def sharding(model: Any, places: Places) -> NamedSharding:
        spec = list(spec_of(places, split))
        own = () if isinstance(model, Wanted) or model is None else model.sharding.spec
        kept = range(len(members) if is_gradient else len(own) - 1, len(own)) if own else ()
        for axis in kept:
            spec[axis] = None
        taken = {name for entry in spec for name in names_in(entry)}
        for axis in kept:
            spec[axis] = own[axis] if taken.isdisjoint(names_in(own[axis])) else None
        return NamedSharding(mesh, jax.P(*spec))

    structure: Any = jax.tree.structure(wanted)
    models = structure.flatten_up_to(models)
    return list(map(sharding, models, places_of([wanted], shapes, members, batch)))


class FlatJob(NamedTuple):
    """A job as a function from a list of arrays to a list of arrays."""

    job: Job
    # For this job or a shard's. Gradients are summed over its members, in any float dtype.
    run: Callable[[Job, Sequence[Any]], list[Array]]
    structure: Any  # of the operands, of which the first is the layer
    operands: Sequence[Any]  # their shapes and dtypes
    results: Sequence[Any]

    @property
    def sizes(self) -> Shape:
        return *self.job.members, *self.job.batch

    @property
    def operand_places(self) -> list[Places]:
        return self._places(self.structure.unflatten(self.operands), self.operands)

    @property
    def result_places(self) -> list[Places]:
        return self._places([self.job.wanted], self.results)

    def _places(self, trees: Sequence[Any], types: Sequence[Any]) -> list[Places]:
        return places_of(trees, [a.shape for a in types], self.job.members, self.job.batch)

    def whole(self, *leaves: Array) -> list[Array]:
        return self._cast(self.run(self.job, self.structure.unflatten(leaves)))

    def _cast(self, results: Iterable[Array]) -> list[Array]:
        return [a.astype(like.dtype) for a, like in zip(results, self.results, strict=True)]

    def shard(self, mesh: Any, split: Split) -> tuple[Callable[..., list[Array]], list[Any]]:
        """What each device runs, and the types of its results. Only rows may divide unevenly."""
        ways = [math.prod(mesh.shape[name] for name in names) for names in split]
        sizes = [-(-size // n) for size, n in zip(self.sizes, ways, strict=True)]
        rank = len(self.job.members)
        types = [
            jax.ShapeDtypeStruct(
                [n if at is None else sizes[at] for n, at in zip(a.shape, places, strict=True)],
                a.dtype,
            )
            for a, places in zip(self.results, self.result_places, strict=True)
        ]

        def run(*leaves: Array) -> list[Array]:
            operands = self.structure.unflatten(leaves)
            for place, size in enumerate(self.sizes):
                if size % ways[place]:
                    rows = lax.axis_index(split[place]) * sizes[place] + jnp.arange(sizes[place])
                    operands = self._without_filler(operands, place, rows < size)
            wants = [Wanted(a.shape[:rank]) for a in types]
            job = self.job._replace(
                layer=jax.tree.map(jax.typeof, operands[0]),
                members=tuple(sizes[:rank]),
                wanted=jax.tree.unflatten(jax.tree.structure(self.job.wanted), wants),
            )
            return self._cast(map(summed, self.run(job, operands), self.result_places))

        def summed(result: Array, places: Places) -> Array:
            # Only a gradient lacks a place, and then each shard has its share of it.
            names = tuple(
                name for at, part in enumerate(split) if at not in places for name in part
            )
            if not names:
                return result
            return lax.psum(result.astype(np.float32) if result.dtype in HALF else result, names)

        return run, types

    def _without_filler(self, operands: Any, place: int, real: Array) -> Any:
        """XLA fills up the last shards with rows that may hold anything, so they are masked."""

        def along(axis: int, rank: int) -> Array:
            return real.reshape(-1, *[1] * (rank - axis - 1))

        def cleared(a: Array) -> Array:
            return jnp.where(along(place + 1, a.ndim), a, jnp.zeros((), a.dtype))

        def rows_cleared(tree: Any) -> Any:
            if not isinstance(tree, Operands):
                return jax.tree.map(cleared, tree)
            parts = {name: getattr(tree, name) for name in ("x", "state", "flags", "keep")}
            return tree._replace(**jax.tree.map(cleared, parts))

        layer, *others = operands
        if layer.flags.mask is None:
            rank = len(self.job.members)
            mask = jnp.ones((*[1] * rank, *layer.first_x.shape[rank:-1]), bool)
            layer = layer._replace(flags=layer.flags._replace(mask=mask))
        return tuple(map(rows_cleared, (layer, *others)))
