"""Selects the masked rows away wherever a step has them meet an array that all rows share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jseq._src.jax_utils import axes, jaxprs, onnx_tracing, sharded_types

Tree = Any
# For each of the batch's axes that is longer than 1, where it is in an array, or else None.
Rows = tuple[int | None, ...]


def unless_all_masked(tree: Tree, mask: Array | None) -> Tree:
    """`tree`, which gets no gradient if no step that uses it is real.

    Under `shard_map` this holds only for the leaves that vary as the mask does.
    """
    if mask is None or onnx_tracing.is_active():
        return tree

    def gate(a: Any) -> Any:
        aval = jax.typeof(a)
        if not (isinstance(aval, jax.core.ShapedArray) and jaxprs.is_differentiable(aval)):
            return a
        varying = sharded_types.varying_axes(aval)
        if not varying >= sharded_types.varying_axes(jax.typeof(mask)):
            return a
        is_used = sharded_types.vary(mask.any(), varying)
        return _ones_unless(_for_all_who_share(lax.stop_gradient(a), is_used), a)

    return jax.tree.map(gate, tree)


def _ones_unless(condition: Array, a: Array, filler: int = 1) -> Array:
    """More functions are finite at one than at zero."""
    return jnp.where(condition, a, jnp.full_like(a, filler))


def copying_a_real_row(real: Array, a: Array) -> Array:
    """`a`, with its first real row in the masked ones. A sum, unlike a gather, can be sharded.

    `real` has the rank of `a`, or only its leading axes.
    """
    real = lax.expand_dims(real, range(real.ndim, a.ndim))
    batch = tuple(axis for axis, size in enumerate(real.shape) if size != 1)
    places = jnp.where(real, lax.iota(jnp.int32, real.size).reshape(real.shape), real.size)
    first = jnp.where(places == places.min(), a, jnp.zeros_like(a))
    return jnp.where(real, a, first.sum(batch, a.dtype, keepdims=True))


class Guard:
    """Evaluates jaxprs for one time step, whose `real [*batch]` says which rows exist."""

    def __init__(self, real: Array) -> None:
        self.batch = [axis for axis, size in enumerate(real.shape) if size != 1]
        self.rank, self.real = real.ndim, real.reshape([real.shape[n] for n in self.batch])

    def leading(self, jaxpr: Any) -> list[Rows]:
        """The rows of results that start with the batch's axes."""
        return [
            tuple(n if a.aval.ndim >= self.rank else None for n in self.batch)
            for a in jaxpr.outvars
        ]

    def traced_back(
        self, jaxpr: Any, results: Sequence[Rows], sources: Sequence[Any] = ()
    ) -> tuple[Callable[[Any], Rows], Any]:
        """The rows of any variable, and for each equation its link along each axis of the batch.

        Where the results' rows are lost, those of `sources`, which start with the batch, serve.
        """
        sources = [var for var in sources if var.aval.ndim >= self.rank]
        found = [
            axes.traced_back(
                jaxpr,
                [one[n] for one in results],
                axes.traced_forward(jaxpr, dict.fromkeys(sources, axis)),
            )
            for n, axis in enumerate(self.batch)
        ]

        def rows(atom: Any) -> Rows:
            return tuple(None if jaxprs.is_literal(atom) else one.get(atom) for one, _ in found)

        return rows, {id(e): [links[n] for _, links in found] for n, e in enumerate(jaxpr.eqns)}

    def loses_rows(self, jaxpr: Any, sources: Sequence[Any]) -> bool:
        """Whether the data in `sources` meet a shared array where their rows are not known."""
        _, links = self.traced_back(jaxpr, self.leading(jaxpr))
        data = jaxprs.computed_from(jaxpr, sources) & jaxprs.needed_for(jaxpr, jaxpr.outvars)
        return any(
            None in links[id(equation)]
            and not data.isdisjoint(equation.outvars)
            and any(
                jaxprs.is_differentiable(var.aval)
                for var in jaxprs.variables_in(equation.invars) - data
            )
            for equation in jaxpr.eqns
        )

    def can_select(self, aval: Any) -> bool:
        """Any key will do for a masked row. Under `shard_map`, a select must not change a type."""
        if not isinstance(aval, jax.core.ShapedArray) or jnp.issubdtype(
            aval.dtype, jax.dtypes.extended
        ):
            return False
        return sharded_types.varying_axes(aval) >= sharded_types.varying_axes(jax.typeof(self.real))

    def select(self, a: Any, rows: Sequence[Any], filler: int | None = 1) -> Any:
        """`a`, with `filler` in the masked rows. None stands for a copy of a real row."""
        aval = jax.typeof(a)
        if None in rows or not self.can_select(aval):
            return a
        if len(set(rows)) < len(rows):  # A reshape has merged the batch's axes.
            return a
        real = self.real
        for n, axis in enumerate(rows):  # A reshape may have merged an axis with those after it.
            if aval.shape[axis] != real.shape[n]:
                real = jnp.repeat(real, aval.shape[axis] // real.shape[n], n)
        real = real.transpose(sorted(range(len(rows)), key=rows.__getitem__))
        others = [axis for axis in range(aval.ndim) if axis not in rows]
        real = lax.expand_dims(real, others)
        selected = _ones_unless(real, a, 1 if filler is None else filler)
        selected = copying_a_real_row(real, selected) if filler is None else selected
        return sharded_types.resharded(selected, aval.sharding)

    def run(
        self,
        jaxpr: Any,
        arguments: list[Any],
        results: Sequence[Rows],
        varying: list[bool],
        around: Callable[[jaxprs.Apply], jaxprs.Apply] = lambda apply: apply,
    ) -> list[Any]:
        """`varying` says which arguments come from the step's input and state."""
        rows, links = self.traced_back(jaxpr, results)
        sources = (var for var, flag in zip(jaxpr.invars, varying, strict=True) if flag)
        dependent = jaxprs.computed_from(jaxpr, sources)

        def is_shared(atom: Any) -> bool:
            if jaxprs.is_literal(atom) or not jaxprs.is_differentiable(atom.aval):
                return False
            if not self.can_select(atom.aval):
                return True
            # With no axis to go by, as under `vmap`, only the data can belong to a row.
            return None in rows(atom) if self.batch else atom not in dependent

        def apply(equation: Any, operands: list[Any]) -> Sequence[Any]:
            name, own = jaxprs.name_of(equation), links[id(equation)]
            shared = list(map(is_shared, equation.invars))
            if name == "custom_jvp_call":  # Its sums over the rows need a real one to be finite.
                operands = [
                    _ones_unless(self.real.any(), a) if s and self.can_select(jax.typeof(a)) else a
                    for a, s in zip(operands, shared, strict=True)
                ]
            if name in ("custom_vjp_call", "custom_jvp_call"):  # There may be no real step at all.
                operands = [
                    unless_all_masked(a, self.real) if s else a
                    for a, s in zip(operands, shared, strict=True)
                ]
            is_of_rows = (
                None not in own if self.batch else not dependent.isdisjoint(equation.outvars)
            )
            if not any(shared):
                return jaxprs.bind(equation, operands)
            if not is_of_rows:  # It may yet make rows of a shared array, as `tile` does.
                results = jaxprs.bind(equation, operands)
                if self.batch and dependent.isdisjoint(equation.outvars):
                    return list(map(self.select, results, map(rows, equation.outvars)))
                return results
            places = [
                tuple(link[n] for link in own) for n in range(len(shared) + len(equation.outvars))
            ]
            given, made = jaxprs.cut(places, len(shared))
            flags = [
                bool(self.batch) or (not jaxprs.is_literal(a) and a in dependent)
                for a in equation.invars
            ]
            if name not in ("add", "sub", "concatenate"):  # Their slopes do not depend on the rows.
                filler = None if name == "custom_jvp_call" else 1
                operands = [
                    self.select(a, at, filler)
                    if flag and jaxprs.is_differentiable(jax.typeof(a))
                    else a
                    for a, at, flag in zip(operands, given, flags, strict=True)
                ]
            results = self._inside(equation, operands, given, made, flags)
            return list(map(self.select, results, made))

        arguments = [
            self.select(a, rows(v)) if self.batch or v in dependent else a
            for v, a in zip(jaxpr.invars, arguments, strict=True)
        ]
        return jaxprs.evaluated(jaxpr, arguments, around(apply))

    def _inside(
        self,
        equation: Any,
        operands: list[Any],
        given: list[Rows],
        made: list[Rows],
        varying: list[bool],
    ) -> Sequence[Any]:
        """An equation that may itself have rows meet shared arrays, in its body or in its rule."""
        name, settings = jaxprs.name_of(equation), equation.params

        def guarded(body: Any, results: list[Rows], varying: list[bool]) -> Callable[..., Any]:
            def run(*arguments: Any) -> list[Any]:
                function = functools.partial(jaxprs.evaluated, body)
                program, captured = jaxprs.traced_flat(function, arguments)
                flags = [False] * len(captured) + varying
                return self.run(program.jaxpr, [*captured, *arguments], results, flags)

            return run

        if name in jaxprs.CHECKPOINTS:
            options = {key: settings[key] for key in ("prevent_cse", "policy")}
            return jax.checkpoint(guarded(settings["jaxpr"], made, varying), **options)(*operands)
        if name == "cond" and not settings.get("branches_platforms"):
            branches = [guarded(branch, made, varying[1:]) for branch in settings["branches"]]
            return lax.switch(operands[0], branches, *operands[1:])
        if name == "scan":
            count, carried = jaxprs.scan_counts(settings)
            constants, first, xs = jaxprs.cut(operands, count, carried)
            stacked = [tuple(None if n is None else n - 1 for n in rows) for rows in made[carried:]]
            flags = [flag or count <= n < count + carried for n, flag in enumerate(varying)]
            step = guarded(settings["jaxpr"], made[:carried] + stacked, flags)
            options = {key: settings[key] for key in ("length", "reverse", "unroll")}

            def body(carry: list[Any], x: list[Any]) -> Any:
                return jaxprs.cut(step(*constants, *carry, *x), carried)

            last, ys = lax.scan(body, first, xs, **options)
            return [*last, *ys]
        if name == "custom_vjp_call" and self.batch:
            return with_masked_sums(equation, given, lambda real, _: real, self.real, operands)
        return jaxprs.bind(equation, operands)


def with_masked_sums(
    equation: Any,
    given: list[Rows],
    counted: Callable[[Array, list[Any]], Array],
    real: Array,
    operands: list[Any],
) -> Any:
    """A `custom_vjp` call, which has gradients only from the rows `counted(real, cotangents)`."""

    def call(operands: list[Any]) -> Any:
        return jaxprs.bind(equation, operands)

    def backward(saved: Any, cotangents: Any) -> Any:
        guard, operands = Guard(counted(saved[0], cotangents)), saved[1]
        program, captured = jaxprs.traced_flat(
            lambda a, d: jax.vjp(call, a)[1](d)[0], operands, cotangents
        )
        dimensions = axes.Dimensions(program.jaxpr.eqns)
        inputs = zip(program.jaxpr.invars[len(captured) :], given, strict=False)
        of_rows: list[Any] = [(var, rows) for var, rows in inputs if None not in rows]
        for var, rows in of_rows:
            for first, axis in zip(of_rows[0][1], rows, strict=True):
                dimensions.join((of_rows[0][0], first), (var, axis))
        batch = [dimensions.of(var, axis) for var, rows in of_rows[:1] for axis in rows]

        def apply(equation: Any, values: list[Any]) -> Sequence[Any]:
            def rows(atom: Any) -> Rows:
                return tuple(dimensions.axis_in(atom, one) for one in batch) or (None,)

            is_sum = equation.primitive.name in ("reduce_sum", "dot_general")
            if is_sum and None in rows(equation.outvars[0]):
                pairs = zip(values, equation.invars, strict=True)
                values = [guard.select(a, rows(atom), 0) for a, atom in pairs]
            return jaxprs.bind(equation, values)

        gradients = program(captured, operands, cotangents, apply=apply)
        return None, [
            guard.select(a, rows, 0) if jaxprs.is_differentiable(a) else a
            for a, rows in zip(gradients, given, strict=True)
        ]

    masked = jax.custom_vjp(lambda _, operands: call(operands))
    masked.defvjp(lambda real, operands: (call(operands), (real, operands)), backward)
    return masked(real, operands)


@jax.custom_batching.custom_vmap
def _for_all_who_share(value: Array, flag: Array) -> Array:
    """`flag`, or whether it holds in any element of a `vmap` that shares `value`."""
    return flag


@_for_all_who_share.def_vmap
def _any_element(size: int, mapped: list[bool], value: Array, flag: Array) -> tuple[Array, bool]:
    if mapped[1] and not mapped[0]:
        # Inner elements that have values of their own come after this axis.
        return _for_all_who_share(value, flag.any(0)), False
    return _for_all_who_share(value, flag), mapped[1]
