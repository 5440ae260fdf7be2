"""A graph's values by XLA, with which the scan writes the tape that the kernel reads."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.core.checks import Shape
from jseq._src.rowir.graph import Node, Ref, ancestors, number_in
from jseq._src.rowir.values import Outside, computed

_OPERATIONS: dict[str, Callable[..., Array]] = {
    "bfloat16": lambda a: lax.reduce_precision(a, 8, 7),
    "float16": lambda a: a.astype(np.float16),
    "greatest": functools.partial(jnp.max, axis=-1, keepdims=True),
    "join": lambda *parts: jnp.concatenate(parts, -1),
    "least": functools.partial(jnp.min, axis=-1, keepdims=True),
    "round": jnp.round,
    "select": lambda which, a, b: jnp.where(which != 0, b, a),
    "sum": functools.partial(jnp.sum, axis=-1, keepdims=True),
}


def evaluated(
    results: Sequence[Sequence[Ref]],
    inputs: Mapping[Any, Array],
    given: Mapping[Outside, Any],
    batch: Shape,
) -> list[Array]:
    """The pieces of each, joined as `[*batch, width]`, from the inputs and the parameters."""
    values: dict[Node, Array] = {}

    def read(ref: Ref) -> Array:
        return jnp.broadcast_to(values[ref.node][..., ref.span], (*batch, ref.width))

    def value(node: Node, *operands: Array) -> Any:
        name, detail = node.operation, node.detail
        if name == "input":
            return inputs[detail]
        if name == "number":
            return np.full(1, number_in(node))
        if name in ("vector", "table"):
            return computed([detail.array], given)[0]
        if name == "gather":
            return operands[0][..., np.frombuffer(detail, np.int64)]
        if name == "product":
            shape = operands[0].shape[-1], node.width
            k, j = (lax.broadcasted_iota(np.int32, shape, axis) for axis in range(2))
            array = jnp.ravel(computed([detail.array], given)[0]).astype(np.float32)
            matrix = array[detail.offset + k * detail.down + j * detail.along]
            return jnp.dot(operands[0], matrix, precision=lax.Precision.HIGHEST)
        return (_OPERATIONS.get(name) or getattr(lax, name))(*operands)

    for node in ancestors(ref for pieces in results for ref in pieces):
        values[node] = jnp.asarray(value(node, *map(read, node.operands)), np.float32)
    return [jnp.concatenate(list(map(read, pieces)), -1) for pieces in results]
