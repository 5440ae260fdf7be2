"""Has the matrices that a traced function closes over packed only once.

A built-in cell's are packed while the program is lowered. Any other step's are only embedded in the
program, and its first call packs those that lowering has found to be constants.
"""

import dataclasses
import functools
import math
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jseq._src.backends.specs import CellSpec
from jseq._src.core import checks, packing
from jseq._src.core.matrix_forms import Twice, is_packed
from jseq._src.core.params import Params
from jseq._src.jax_utils import sharded_types, trace_cache, traces

# Up to this many weights, one step of one row in a loop is faster as XLA's own code than packed.
_MOST_LEFT_UNPACKED = 100_000
# Outside a loop the step may be a whole program. JAX wakes another thread for one of 1,000
# operations or more, which takes longer than the step, and it counts none for the kernel.
_MOST_LEFT_UNPACKED_IN_A_STREAM = 300
_PURE = "add|broadcast_in_dim|concatenate|constant|convert|multiply|reshape|slice|transpose"
_lifetimes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def held_still(params: Any) -> Any:
    """Under `jit`, copies of the NumPy arrays, which their owner may go on to change in place.

    A compiled program would otherwise see such a change in some of them and not in others.
    """

    def copy_of(array: np.ndarray) -> np.ndarray:
        copy = np.array(array, _dtype_of(array))
        last = _copies.get(id(array))  # A layer that is called often has one set of constants.
        if last is not None and _contents(last) == _contents(copy):
            return last
        _copies[id(array)] = copy
        return copy

    if not _has_numpy(params) or not traces.is_within_jit():
        return params
    return jax.tree.map(lambda a: copy_of(a) if isinstance(a, np.ndarray) else a, params)


def can_pack(spec: CellSpec, params: Params, x: Any) -> bool:
    """Whether these are constants of a program, which the CPU kernel would read faster packed."""
    if is_packed(first := params["l0"]) or not _are_constants(spec, params, x):
        return False
    matrices = [cell[name] for cell in params.values() for name in packing.gates_in(cell, 1)]
    row_steps = math.prod(x.shape[:-1])
    few = _MOST_LEFT_UNPACKED if traces.is_within_loop() else _MOST_LEFT_UNPACKED_IN_A_STREAM
    return (
        all(_dtype_of(matrix) in packing.DTYPES for matrix in matrices)
        and packing.pays(first["kernel"].shape[1] // spec.equations.kind.gates, row_steps)
        and (row_steps > 1 or sum(matrix.size for matrix in matrices) > few)
        # An eager loop keeps its trace too, but passes it the NumPy arrays anew on every call.
        and (not _has_numpy(matrices) or traces.is_within_jit())
    )


def constant_matrices(leaves: Sequence[Any]) -> list[bool]:
    """Which of a step's arrays are worth `embedded`."""
    flags = [np.ndim(a) > 1 and checks.is_float(a) and _is_on_one_cpu(a) for a in leaves]
    can = any(flags) and traces.is_within_jit() and _can_hold_constants()
    return [can and flag for flag in flags]


def embedded(array: Any) -> Any:
    """The array as a constant that stays one. JAX may make an argument of any other."""
    return _primitive.bind(matrix=_Constant(array, None), lifetime=_lifetime(array))[0]


def with_embedded_matrices(tree: Any) -> Any:
    """The same object, if it has no constant ones."""
    leaves, structure = jax.tree.flatten(tree)
    if not any(flags := constant_matrices(leaves)):
        return tree
    pairs = zip(leaves, flags, strict=True)
    return jax.tree.unflatten(structure, (embedded(a) if flag else a for a, flag in pairs))


def embedded_if_prepared(spec: CellSpec, params: Params, x: Any) -> Params:
    """JAX may pass each constant as an argument, at a microsecond in every call."""
    if is_packed(params["l0"]) and _are_constants(spec, params, x) and traces.is_within_jit():
        return (
            jax.tree.map(embedded, params)
            if math.prod(x.shape[:-1]) <= packing.SHORT_CALL
            else params
        )
    return params


def is_constant(value: Any) -> bool:
    """Whether a value of a program that is being lowered is the same in every call."""
    waiting, seen = [value], {value}
    while waiting:
        name = getattr(maker := waiting.pop().owner, "name", "")
        is_embedded = name == "func.call" and _primitive.name in str(maker.attributes["callee"])
        if not (is_embedded or re.fullmatch(rf"stablehlo\.({_PURE})", name)):
            return False
        waiting += set(maker.operands) - seen
        seen.update(maker.operands)
    return True


def _are_constants(spec: CellSpec, params: Params, x: Any) -> bool:
    return (
        isinstance(x, jax.core.Tracer)
        and not sharded_types.is_symbolic(x.shape)
        and any(backend.platform == "cpu" for backend in spec.backends)
        # A parameter that is traced may be differentiated, or mapped.
        and all(map(_is_on_one_cpu, jax.tree.leaves(params)))
        and _can_hold_constants()
    )


def _can_hold_constants() -> bool:
    return (
        jax.sharding.get_abstract_mesh().empty
        # Otherwise only `grad` or `vmap` is tracing, and this would pack on every call.
        and trace_cache.is_staging()
        and not trace_cache.constants_become_arguments()
    )


def run_packed(run: Callable[..., Any], gates: int, params: Params, *arrays: Any) -> Any:
    """`run(params, *arrays)`. Its derivatives never see the packed matrices."""

    def twice(matrix: Any, gates: int) -> Twice:
        return Twice(*_primitive.bind(matrix=_Constant(matrix, gates), lifetime=_lifetime(matrix)))

    @jax.custom_jvp
    def served(*arrays: Any) -> Any:
        cells = {
            name: {
                **cell,
                **{k: twice(cell[k], n) for k, n in packing.gates_in(cell, gates).items()},
            }
            for name, cell in params.items()
        }
        return run(cells, *arrays)

    served.defjvp(functools.partial(jax.jvp, functools.partial(run, params)))
    return served(*arrays)


def _lifetime(array: Any) -> Any:
    """An empty jaxpr, which lives only as long as the equations that hold this array.

    JAX caches a primitive's types by its parameters, which would keep a discarded model's weights.
    It drops an entry when a jaxpr among them dies.
    """
    return _lifetimes.setdefault(id(array), jax.make_jaxpr(lambda: ())())


def _has_numpy(tree: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree))


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.tobytes()


def _dtype_of(array: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(array.dtype)


def _is_on_one_cpu(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or [d.platform for d in array.devices()] == ["cpu"]


@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    """Equal for the same array, so that a layer that is called often is lowered once."""

    array: Any = dataclasses.field(repr=False)
    gates: int | None  # None if it is not to be packed

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Constant) and self.array is other.array and self.gates == other.gates
        )

    def __hash__(self) -> int:
        return id(self.array)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.array, dtype)

    def forms(self, plain: Any) -> list[Any]:
        return [plain, packing.pack(plain, self.gates)] if self.gates else [plain]


def _abstract_results(*, matrix: _Constant, lifetime: Any) -> list[Any]:
    shapes, gates = [shape := matrix.array.shape], matrix.gates
    shapes += [packing.packed_shape(shape[0], gates, shape[1] // gates)] if gates else []
    dtype, is_weak = _dtype_of(matrix.array), getattr(matrix.array, "weak_type", False)
    return [jax.core.ShapedArray(shape, dtype, is_weak) for shape in shapes]


def _run_eagerly(*, matrix: _Constant, lifetime: Any) -> list[Any]:
    return matrix.forms(jnp.asarray(matrix.array))


def _lower(on_cpu: bool, context: Any, *, matrix: _Constant, lifetime: Any) -> Any:
    """Only the form that the program will read is a constant. The other is dead code."""
    array, gates = np.asarray(matrix, _dtype_of(matrix.array)), matrix.gates
    if not (gates and on_cpu) or context.module_context.lowering_parameters.for_export:
        given = context.replace(avals_in=context.avals_out[:1])
        return mlir.lower_fun(matrix.forms)(given, mlir.ir_constant(array))
    both = mlir.lower_fun(lambda a: [packing.unpack(a, array.shape[1] // gates), a])
    given = context.replace(avals_in=context.avals_out[1:])
    return both(given, mlir.ir_constant(packing.pack(array, gates)))


# It has no operands, so it needs no rule for any transform.
_primitive = Primitive("jseq_constant_matrix")
_primitive.multiple_results = True
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_abstract_results)
mlir.register_lowering(_primitive, functools.partial(_lower, True), "cpu", inline=False)
mlir.register_lowering(_primitive, functools.partial(_lower, False), inline=False)
