"""Matrices in 8 bits, laid out for the CPU kernel's integer dot products.

Element (k, j) stands for an integer times the scales of row k and of column j. The kernel
multiplies `x` by the rows' scales before it rounds it, so the units of a feature do not matter.

An input far from zero would multiply the weights' rounding errors. So a matrix also keeps its exact
products with two likely offsets: one that all features share, and the one that its bias cancels.

Rounding is done by NumPy, which can refuse a matrix and has nothing to compile.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.core import checks, packing

# These must agree with backends/cpu/csrc/kernel_api.h.
ZERO = 128  # added to each integer, since x86 multiplies unsigned bytes by signed ones
MOST_ROWS = 1 << 16
_QUAD = 4  # rows in one dot product
_OFFSETS = 2
# The largest estimated error in the gates, relative to their size, at which a matrix is taken.
_MOST_ERROR = 0.06


Floats = np.ndarray


class Quantized(NamedTuple):
    integers: Any  # [G, strips, rows / 4, 16, 4]
    columns: Any  # [G, strips, 2, 16]: their scales, and the sums of their integers
    rows: Any  # their scales
    offsets: Any  # [2, rows]: orthonormal or zero, and scaled as the input will be
    products: Any  # [2, G, strips, 16]: of the offsets by the exact weights
    spreads: Any  # 1 if `dequantize` is to match those products, or else 0


def quantized_types(rows: int, gates: int, hidden: int) -> Quantized:
    _, strips, _, width = packing.packed_shape(rows, gates, hidden)
    floats = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    return Quantized(
        jax.ShapeDtypeStruct((gates, strips, -(-rows // _QUAD), width, _QUAD), np.uint8),
        floats((gates, strips, 2, width)),
        floats((rows,)),
        floats((_OFFSETS, rows)),
        floats((_OFFSETS, gates, strips, width)),
        floats(()),
    )


def quantize(name: str, matrix: Any, bias: Any, gates: int, reads_x: bool) -> Quantized:
    """Raises, with its `name`, if the matrix cannot be held well.

    `bias` is what is added to its product. Unlike `h`, `x` may be in any units.
    """

    def on_host(*arrays: Any) -> Quantized:
        with np.errstate(all="ignore"):  # Weights that are not finite pass, and make `y` NaN.
            matrix, bias = (np.asarray(a, np.float32) for a in arrays)
            return _quantize(name, matrix, np.where(np.isfinite(bias), bias, 0), gates, reads_x)

    if all(checks.known_values(a) is not None for a in (matrix, bias)):
        return jax.tree.map(jnp.asarray, on_host(matrix, bias))
    types = quantized_types(len(matrix), gates, len(bias) // gates)
    arrays = jax.lax.stop_gradient((matrix, bias))
    return jax.pure_callback(on_host, types, *arrays, vmap_method="sequential")


def dequantize(matrix: Quantized, hidden: int) -> Array:
    """The rounded weights, moved by the least that gives the offsets their exact products."""
    dot = functools.partial(jnp.matmul, precision="highest")
    quads = matrix.integers.astype(np.float32) - ZERO
    strips = quads.swapaxes(3, 4).reshape(*quads.shape[:2], -1, packing.STRIP)
    scaled = packing.unpack(strips[:, :, : len(matrix.rows)] * matrix.columns[:, :, :1], hidden)
    exact = packing.unpack(jnp.moveaxis(matrix.products, 0, 2), hidden)
    lacking = matrix.spreads * (exact - dot(matrix.offsets, scaled))
    return (scaled + dot(matrix.offsets.T, lacking)) * matrix.rows[:, None]


def _quantize(name: str, matrix: Floats, bias: Floats, gates: int, reads_x: bool) -> Quantized:
    def require_small(error: float, cause: str) -> None:
        if error > _MOST_ERROR:
            raise ValueError(
                f"dtype='int8' cannot hold {name}: {cause}. That could put the gates {error:.0%} "
                "off. Prepare it in a float dtype."
            )

    rows = _row_scales(abs(matrix))
    scaled = _divided(matrix, rows[:, None])
    scales = abs(scaled).max(0) / 127
    integers = np.round(_divided(scaled, scales))
    rounding = integers * scales - scaled
    require_small(
        _error_of_outliers(matrix, rows, rounding * rows[:, None], reads_x),
        "a few of its weights are so far above the rest that the rest would be lost",
    )

    shared = _unit(rows)
    # What the shared offset explains is left out, so that it cannot drown the rest.
    rest = _without(_unit(shared @ scaled), bias)
    offsets = np.stack([shared, _orthonormal_to(shared, _input_for(rest, scaled))])
    if reads_x:
        require_small(
            _error_of_hidden_offset(scaled, rounding, rest),
            "its bias cancels a large offset in x, which would multiply the rounding errors",
        )
    # Spreading would fill in a pruned row, on whose zeros a large feature may count.
    is_pruned = (((matrix == 0).mean(1) > 1 / 8) & (rows > 0)).any()
    spreads = not is_pruned or _lower_quartile(bias) > 0.5

    padded = packing.pack(np.pad(integers, ((0, -len(rows) % _QUAD), (0, 0))), gates)
    quads = padded.reshape(*padded.shape[:2], -1, _QUAD, packing.STRIP).swapaxes(3, 4)
    columns = packing.pack(np.stack([scales, integers.sum(0)]), gates)
    products = np.moveaxis(packing.pack(offsets.astype(np.float64) @ scaled, gates), 2, 0)
    floats = (np.array(a, np.float32) for a in (columns, rows, offsets, products, spreads))
    return Quantized((quads + ZERO).astype(np.uint8), *floats)


def _row_scales(sizes: Floats) -> Floats:
    def typical(a: Floats) -> Floats:  # The mean alone would blow up a pruned row's few weights.
        return np.maximum(a.mean(1), a.max(1) / 16)

    # A large column has a scale of its own. In the rows' it would cost every other column its bits.
    # Evening out those under four times the usual size made trained networks less accurate.
    columns = _divided(sizes, typical(sizes)[:, None]).mean(0)
    return typical(sizes / np.maximum(columns / 4, 1))


def _input_for(product: Floats, matrix: Floats) -> Floats:
    """Least squares, by conjugate gradients, which need no more memory than the matrix."""
    size = abs(product).max()
    solution = np.zeros(len(matrix), np.float32)
    direction = residual = matrix @ _divided(product, size)
    first = left = residual @ residual
    for _ in range(100):
        if not left > 1e-12 * first:
            break
        image = direction @ matrix
        step = _divided(left, image @ image)
        solution = solution + step * direction
        residual = residual - step * (matrix @ image)
        before, left = left, residual @ residual
        direction = residual + left / before * direction
    return size * solution


def _error_of_hidden_offset(scaled: Floats, rounding: Floats, bias: Floats) -> float:
    """With more rows than its rank, a matrix has many inputs for one product.

    A made-up offset that moves the gates as far as `bias` does shows how much cannot be found.
    """
    sample = np.random.default_rng(0).standard_normal(len(scaled), np.float32)
    sample *= _divided(_lower_quartile(bias), _lower_quartile(sample @ scaled))
    missed = sample - _input_for(sample @ scaled, scaled)
    return 4 * np.sqrt(((missed @ rounding) ** 2).mean())  # 4 allows for the rounding of `x`.


def _error_of_outliers(matrix: Floats, rows: Floats, rounding: Floats, reads_x: bool) -> float:
    """A few large weights take the bits of the others, and of the input by their rows' scales."""
    some = slice(None, None, matrix.shape[1] // 128 | 1)  # columns, since medians are slow

    def error_for(sizes: Floats) -> float:  # of the features
        squares, errors = (
            np.minimum(abs(a) * sizes[:, None], 1e15) ** 2 for a in (matrix, rounding)
        )
        # The input's rounding error, at some 190 steps. `x` may get a second term.
        lost = (rows * sizes).max() / (190 * 12**0.5) / (127 if reads_x else 1)
        noise = errors.sum(0) + np.minimum(_divided(lost, rows * sizes) ** 2, 1) @ squares
        # Outliers saturate a gate, so past 2 only the bulk of a column counts as its signal. The
        # mean of a normal variable's squares is 2.2 times their median.
        columns = squares[:, some].T
        bulk = _median(2.2 * _median(columns) * (columns > 0).sum(1))
        signal = min(_median(columns.sum(1)), max(bulk, 2**2))
        return np.sqrt(np.minimum(_divided(noise, signal), 1).mean())

    alike = error_for(np.ones_like(rows))
    if not reads_x:
        return alike
    typical = _median(abs(matrix[:, some]))
    return min(alike, error_for(_divided(np.sign(typical), typical)))


def _median(sizes: Floats) -> Any:
    """Along the last axis, of those that are not zero."""
    above = np.maximum((sizes > 0).sum(-1, keepdims=True) - 1, 0) // 2
    return np.take_along_axis(np.sort(sizes), -1 - above, -1)[..., 0]


def _lower_quartile(values: Floats) -> Any:
    """Of their sizes. An offset moves every bias, whereas training may saturate half the gates."""
    return np.quantile(abs(values), 0.25)


def _unit(vector: Floats) -> Floats:
    vector = _divided(vector, abs(vector).max())  # Its squares might be out of range.
    return _divided(vector, np.linalg.norm(vector))


def _without(unit: Floats, vector: Floats) -> Floats:
    return vector - (vector @ unit) * unit


def _orthonormal_to(unit: Floats, vector: Floats) -> Floats:
    """Zeros if the two are parallel, when the first pass leaves only noise."""
    vector = _without(unit, _unit(_without(unit, vector)))
    return _unit(vector) if vector @ vector > 0.5 else np.zeros_like(vector)


def _divided(values: Any, scales: Any) -> Any:
    """A scale is zero only where its values are. One that is NaN stays so, and reaches `y`."""
    return values / np.where(scales == 0, 1, scales)
