"""A graph's values by XLA, with which the scan writes the tape that the kernel reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.core.checks import Shape
from jseq._src.rowir import strides
from jseq._src.rowir.nodes import Node, Ref, ancestors
from jseq._src.rowir.operations import Form, Op
from jseq._src.rowir.values import Outside, computed


def evaluated(
    results: Sequence[Sequence[Ref]],
    inputs: Mapping[Any, Array],
    given: Mapping[Outside, Any],
    batch: Shape,
) -> list[Array]:
    """The bits of each result, with its pieces joined as `[*batch, width]`."""
    values: dict[Node, Array] = {}

    def read(ref: Ref) -> Array:
        return jnp.broadcast_to(values[ref.node][..., ref.span], (*batch, ref.width))

    def value(node: Node, *operands: Array) -> Any:
        op, detail = node.op, node.detail
        if op is Op.input:
            return inputs[detail]
        if op is Op.number:
            return np.full(1, node.number)
        if op.form is Form.SOURCE:
            return computed([detail.array], given)[0]
        if op is Op.product:
            shape = operands[0].shape[-1], node.width
            k, j = (lax.broadcasted_iota(np.int32, shape, axis) for axis in range(2))
            array = jnp.ravel(computed([detail.array], given)[0]).astype(np.float32)
            matrix = array[detail.offset + k * detail.down + j * detail.along]
            return jnp.dot(operands[0], matrix, precision=lax.Precision.HIGHEST)
        if op.form is Form.STRIDED:
            operands = tuple(a[..., strides.visited(detail, n)] for n, a in enumerate(operands))
        assert op.value.function
        return op.value.function(*operands)

    for node in ancestors(ref for pieces in results for ref in pieces):
        values[node] = jnp.asarray(value(node, *map(read, node.operands)), node.dtype)
    return [
        jnp.concatenate([read(ref).view(np.uint32) for ref in pieces], -1) for pieces in results
    ]
