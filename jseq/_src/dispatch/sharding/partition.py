"""Lowers a pass so that each device runs its own shard of it.

XLA cannot partition a kernel. On an explicit mesh the types say what the shards are, so the pass
goes under `shard_map`. On an automatic one only XLA will know, and `custom_partitioning` asks it.

JAX does not promise the attributes of a lowering's context. The tests of sharding pin them.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding

from jseq._src.backends.interface import Job
from jseq._src.dispatch.sharding.meshes import nearest_mesh
from jseq._src.dispatch.sharding.split import FlatJob, Split, spec_of, split_like
from jseq._src.jax_utils import sharded_types


def is_needed(context: Any) -> bool:
    """Whether the arrays may be spread over several devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1


def obstacle(context: Any, job: Job) -> str | None:
    """Why no kernel can run on the shards, if that is so."""
    if job.spec.is_tied_to_its_batch(job.is_taped):
        return "on several devices, the step's parameters must be the same for every row"
    if _explicit_mesh(context):
        return None
    if isinstance(context.module_context.axis_context, mlir.SPMDAxisContext):
        return "inside shard_map, the mesh's other axes must be explicit and not automatic"
    if not getattr(jax.config, "jax_use_shardy_partitioner", True):
        return "on an automatic mesh it needs the Shardy partitioner"
    if any(jnp.issubdtype(a.dtype, jax.dtypes.extended) for a in context.avals_in):
        return "on an automatic mesh, the step's parameters cannot include a PRNG key"
    if not _stand_in_devices(context):
        return "on an automatic mesh it needs real devices"
    return None


def lower_whole(context: Any, function: Callable[..., Any], *leaves: Any) -> Any:
    """Lowers `function` on types without shardings, which have done their work by now."""
    with jax.disable_jit(False), sharded_types.no_explicit_mesh():
        avals = [jax.core.ShapedArray(a.shape, a.dtype) for a in context.avals_in]
        return mlir.lower_fun(function)(context.replace(avals_in=avals), *leaves)


def lower_shards(context: Any, work: FlatJob, *leaves: Any) -> Any:
    if mesh := _explicit_mesh(context):
        specs = [a.sharding.spec for a in context.avals_in]
        split = split_like(specs, work.operand_places, len(work.sizes))
        return lower_whole(context, _under_shard_map(work, mesh, split), *leaves)
    # The module names a callback only by its address, which the key of the persistent compilation
    # cache may lack, or share with another program's. This dead code tells programs apart.
    lower_whole(context, work.whole, *leaves)
    # JAX gives the devices only to its own primitives. Just their number matters.
    devices = _stand_in_devices(context)
    axes = mlir.ShardingContext(len(devices), devices)
    context = context.replace(module_context=context.module_context.replace(axis_context=axes))
    return lower_whole(context, _partitioned(work, devices), *leaves)


def _explicit_mesh(context: Any) -> Any:
    """The operands' mesh, if their types tell all about their shardings."""
    mesh = sharded_types.explicit_mesh_of(context.avals_in)
    return None if not mesh or any(mesh.shape[name] > 1 for name in mesh.auto_axes) else mesh


def _stand_in_devices(context: Any) -> tuple[Any, ...]:
    count = context.module_context.axis_context.num_devices
    for platform in (*context.module_context.platforms, None):
        with contextlib.suppress(RuntimeError):  # The program may be for another machine.
            if len(devices := jax.devices(platform)) >= count:
                return tuple(devices[:count])
    return ()


def _under_shard_map(work: FlatJob, mesh: Any, split: Split) -> Callable[..., Any]:
    names = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    mesh = mesh.update_axis_types(dict.fromkeys(names, AxisType.Auto))

    def run(*leaves: Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                _opaque(*work.shard(mesh, split)),
                in_specs=tuple(spec_of(places, split) for places in work.operand_places),
                out_specs=tuple(spec_of(places, split) for places in work.result_places),
                axis_names=names,
                check_vma=False,
            )(*leaves)

    return run


def _partitioned(work: FlatJob, devices: Sequence[Any]) -> Callable[..., Any]:
    operand_places, result_places = work.operand_places, work.result_places
    x64 = jax.enable_x64.value  # XLA calls `partition` later, and outside the caller's settings.

    def partition(_: Any, operands: Any, results: Any) -> Any:
        # Results come first, since XLA has merged the operands' shardings into theirs.
        mesh, specs = nearest_mesh(devices, (*results, *operands))
        split = list(split_like(specs, result_places + operand_places, len(work.sizes)))
        for place, size in enumerate(work.job.members):
            while size % math.prod(mesh.shape[name] for name in split[place]):
                split[place] = split[place][:-1]
        shardings = [
            tuple(NamedSharding(mesh, spec_of(places, split)) for places in part)
            for part in (result_places, operand_places)
        ]
        run, types = work.shard(mesh, split)
        return mesh, _opaque(jax.enable_x64(x64)(run), types), *shardings

    def mappings(prefix: str, part: Sequence[Any]) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(
                *(f"{prefix}{n}_{k}" if at is None else f"p{at}" for k, at in enumerate(places))
            )
            for n, places in enumerate(part)
        )

    function = custom_partitioning(_opaque(work.whole, work.results))
    rule = SdyShardingRule(mappings("a", operand_places), mappings("r", result_places))
    function.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return function


def _opaque(function: Callable[..., Any], types: Sequence[Any]) -> Callable[..., Any]:
    """`function`, traced only when it is lowered, and then on types without shardings."""
    types = tuple((a.shape, a.dtype) for a in types)
    return lambda *leaves: tuple(_opaque_call.bind(*leaves, function=function, types=types))


_opaque_call = Primitive("jseq_shard")
_opaque_call.multiple_results = True
_opaque_call.def_abstract_eval(
    lambda *_, function, types: [jax.core.ShapedArray(*pair) for pair in types]
)
mlir.register_lowering(
    _opaque_call, lambda context, *leaves, function, types: lower_whole(context, function, *leaves)
)
