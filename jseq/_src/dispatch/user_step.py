"""Reads any step for the row compiler, and runs a layer of it behind the primitives."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.backends.interface import EXPORTED, are_named
from jseq._src.backends.specs import StepSpec
from jseq._src.core.checks import Shape
from jseq._src.core.operands import StepLayer
from jseq._src.dispatch import constant_weights
from jseq._src.dispatch.notes import Note
from jseq._src.dispatch.primitives import run_layer
from jseq._src.jax_utils import jaxprs, sharded_types, trace_cache
from jseq._src.reference import padding
from jseq._src.reference.directed import Tree, checked_result, first_step
from jseq._src.rowir.from_jaxpr import DTYPES
from jseq._src.rowir.obstacles import Unsupported
from jseq._src.rowir.operations import held_as
from jseq._src.rowir.traced_step import Arguments, TracedStep, traced_step

# (direction, its cell, keep, x, state) -> (y, state), for one time
Step = Callable[[int, Tree, Tree, Tree, Tree], tuple[Tree, Tree]]
Run = Callable[[], tuple[Tree, Tree]]


def on_cpu_only(spec: StepSpec, layer: StepLayer, on_kernel: Run, scan: Run) -> tuple[Tree, Tree]:
    """The primitives are right anywhere, but their scan repeats the forward pass for a gradient."""
    if are_named(spec.backends) or not any(backend.platform for backend in spec.backends):
        return on_kernel()
    if sharded_types.explicit_mesh_of(map(jax.typeof, jax.tree.leaves(layer))):
        on_kernel, scan = typed_alike(on_kernel, scan)
    elsewhere = Note("a step of your own has a kernel only on a CPU").scope()
    return lax.platform_dependent(cpu=on_kernel, default=elsewhere(scan))


def typed_alike(on_kernel: Callable[[], Any], scan: Callable[[], Any]) -> tuple[Any, Any]:
    """The two ways to run a layer, with the explicit shardings that the scan gives its results."""
    try:
        program, captured = jaxprs.traced(scan)
    except Exception:  # JAX refuses a product of these shardings. The primitives take any.
        return on_kernel, on_kernel
    shardings = program.results.unflatten(var.aval.sharding for var in program.jaxpr.outvars)
    return (
        lambda: jax.tree.map(sharded_types.resharded, on_kernel(), shardings),
        lambda: program(captured),
    )


class _Flat(NamedTuple):
    """How a tree of arrays is held as a tuple of 32-bit arrays with one axis of features."""

    structure: Any
    leaves: tuple[tuple[Shape, np.dtype], ...]  # the axes of features, and the dtype

    @classmethod
    def of(cls, name: str, tree: Tree, rank: int) -> "_Flat":
        leaves, structure = jax.tree.flatten(tree)
        for leaf in leaves:
            if leaf.dtype not in DTYPES:
                raise Unsupported(f"it has no {leaf.dtype}, which {name} has")
            if 0 in leaf.shape:
                raise Unsupported(f"{name} has an empty array")
        return cls(structure, tuple((leaf.shape[rank:], leaf.dtype) for leaf in leaves))

    def flattened(self, tree: Tree, also: Any = None) -> tuple[Array, ...]:
        """`also` is a narrower dtype that may stay."""

        def flat(a: Array, features: Shape) -> Array:
            a = a.reshape(*a.shape[: a.ndim - len(features)], math.prod(features))
            stays = a.dtype == held_as(a.dtype) or (also is not None and a.dtype == also)
            return a if stays else a.astype(held_as(a.dtype))

        leaves = self.structure.flatten_up_to(tree)
        return tuple(
            flat(a, features) for a, (features, _) in zip(leaves, self.leaves, strict=True)
        )

    def restored(self, arrays: Sequence[Array], directions: int = 1) -> Tree:
        """The directions' parts of an array are joined along its last axis."""

        def whole(a: Array, features: Shape, dtype: np.dtype) -> Array:
            if directions > 1:
                a = jnp.moveaxis(a.reshape(*a.shape[:-1], directions, *features), a.ndim - 1, -2)
                a = a.reshape(*a.shape[:-2], -1)
            else:
                a = a.reshape(*a.shape[:-1], *features)
            return a if a.dtype == dtype else a.astype(dtype)

        leaves = (whole(a, *leaf) for a, leaf in zip(arrays, self.leaves, strict=True))
        return self.structure.unflatten(leaves)


@dataclasses.dataclass(frozen=True, eq=False)
class ReadLayer:
    """A layer whose steps the row compiler has read. It runs on any operands of its types."""

    spec: StepSpec
    forms: list[_Flat]  # of keep, x and the state
    y: _Flat
    captured: tuple[tuple[Any, ...], ...]  # the arrays that each direction's step reads

    def __call__(self, layer: StepLayer, has_constants: bool = False) -> tuple[Tree, Tree]:
        flat = _flattened(self.spec, layer, self.forms)
        cell = functools.partial(_whole_cell, flat.flags.mask)
        given = tuple(map(cell, self.spec.steps, self.captured, flat.cells))
        cells = constant_weights.with_embedded_matrices(given)
        # Behind a `jit` of its own, lowering would take the constants for arguments.
        run = inspect.unwrap(run_layer) if has_constants or cells is not given else run_layer
        y, final = run(self.spec, flat._replace(cells=cells))
        return self.y.restored(y, len(cells)), self.forms[2].restored(final)


def _whole_cell(mask: Array | None, step: TracedStep, captured: Any, cell: Tree) -> Tree:
    """XLA computes with a row's constants even if the kernel never runs that row."""
    leaves, structure = jax.tree.flatten((captured, cell))
    if mask is not None and step.is_tied_to_its_batch(differentiated=False):
        leaves = padding.without_unused(mask.any(0), step.program, leaves)
    return jax.tree.unflatten(structure, leaves)


def read_layer(spec: StepSpec, step: Step, layer: StepLayer, rank: int) -> ReadLayer:
    """The layer's arrays are any trees that the step takes, with `rank` axes of rows.

    `spec` has no steps yet, and the back ends of the standard cells.
    """
    if any(sharded_types.is_symbolic(a.shape) for a in jax.tree.leaves(layer)):
        raise Unsupported(EXPORTED)
    if trace_cache.jit_is_disabled() and not are_named(spec.backends):
        raise Unsupported("jit is disabled, so the step is to run on values")
    parts = {"keep": layer.keep, "x": layer.x, "state": layer.state}
    forms = [_Flat.of(*part, 1 + rank) for part in parts.items()]
    flat, directions = _flattened(spec, layer, forms), range(len(layer.cells))
    with _without_shardings(flat):
        steps, captured, ys = zip(
            *(_trace(step, d, flat, forms, varying=False) for d in directions), strict=True
        )
    if sharded_types.explicit_mesh_of(map(jax.typeof, jax.tree.leaves(captured))):
        raise Unsupported("on an explicit mesh, the step reads an array that is not in params")
    if len(set(ys)) > 1:
        raise Unsupported("the two directions' outputs differ in shape or dtype")
    if obstacles := [one for traced in steps for one in traced.inference.obstacles]:
        raise Unsupported(*dict.fromkeys(obstacles))
    backends = tuple(filter(None, (backend.for_traced_steps for backend in spec.backends)))
    if not backends:
        raise Unsupported("the GPU kernel has only the standard LSTM and GRU")
    spec = spec._replace(steps=steps, backends=backends)
    if sharded_types.varying_axes(jax.typeof(flat.x[0])) and not spec.equations:
        if any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(captured)):
            raise Unsupported("inside shard_map, the step reads an array that is not in params")
        varying = tuple(_trace(step, d, flat, forms, varying=True)[0] for d in directions)
        spec = spec._replace(varying_steps=varying)
    return ReadLayer(spec, forms, ys[0], captured)


def _flattened(spec: StepSpec, layer: StepLayer, forms: list[_Flat]) -> StepLayer:
    (keep, x, state), fresh = forms, layer.reset_state
    if fresh is not None:
        given = zip(state.structure.flatten_up_to(fresh), state.leaves, strict=True)
        zeros = [
            jnp.zeros((len(layer.cells), *shape), dtype) if a is None else a
            for a, (shape, dtype) in given
        ]
        fresh = state.flattened(state.structure.unflatten(zeros))
    # The built-in scan reads the precision of its products off the dtype of x.
    xs = x.flattened(layer.x, layer.x.dtype if spec.equations else None)
    flat = layer._replace(x=xs, state=state.flattened(layer.state), reset_state=fresh)
    return sharded_types.vary_together(flat._replace(keep=keep.flattened(layer.keep)))


@contextlib.contextmanager
def _without_shardings(flat: StepLayer) -> Iterator[None]:
    """For tracing a step that is to run on any shard, and so must name no explicit mesh."""
    mesh = sharded_types.explicit_mesh_of(map(jax.typeof, jax.tree.leaves(flat)))
    mesh = mesh or jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes and mesh.manual_axes:
        raise Unsupported("inside shard_map, a traced step needs all of the mesh's axes manual")
    try:
        with sharded_types.no_explicit_mesh():
            yield
    except Exception as error:  # A mistake of the user's will be raised again on the scan.
        if isinstance(error, Unsupported) or not mesh.explicit_axes:
            raise
        raise Unsupported(f"without the explicit mesh, the step raises {error!r}") from error


def _trace(
    step: Step, direction: int, flat: StepLayer, forms: list[_Flat], varying: bool
) -> tuple[TracedStep, tuple[Any, ...], _Flat]:
    """A direction's step, the arrays that it reads, and the form of its `y`.

    With `varying` its types say along which axes of a `shard_map` they vary. A kernel needs them
    not to, and a derivative of the scan needs them to.
    """
    structure: Any
    cell, structure = jax.tree.flatten(flat.cells[direction])
    rank, found = flat.x[0].ndim - 2, []

    def flat_step(cell: list[Array], *parts: Sequence[Array]) -> Any:
        keep, x, state = (form.restored(part) for form, part in zip(forms, parts, strict=True))
        y, new = checked_result(step(direction, structure.unflatten(cell), keep, x, state), state)
        if any(leaf.ndim < rank for leaf in jax.tree.leaves(y)):
            raise Unsupported("y has a number that belongs to no row")
        found.append(_Flat.of("y", y, rank))
        return list(found[0].flattened(y)), list(forms[2].flattened(new))

    def bare_type(array: Any) -> Any:
        aval = jax.typeof(array)
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)

    def of_one_time(array: Array) -> Any:
        weak = jax.typeof(array).weak_type
        return jax.ShapeDtypeStruct(array.shape[1:], held_as(array.dtype), weak_type=weak)

    parts = flat.keep, flat.x, flat.state
    rows = [list(map(of_one_time, part)) for part in parts]
    if varying:
        program, captured = jaxprs.traced_flat(flat_step, cell, *jax.tree.map(first_step, parts))
    else:
        program, captured = jaxprs.traced_flat(flat_step, list(map(bare_type, cell)), *rows)
    if program.jaxpr.effects:
        raise Unsupported("the step has a side effect, such as a callback or a mutable reference")
    if any(sharded_types.is_symbolic(a.shape) for a in captured):
        raise Unsupported(EXPORTED)
    types = Arguments(list(map(bare_type, (*captured, *cell))), *rows)
    return traced_step(program, types), tuple(captured), found[0]
