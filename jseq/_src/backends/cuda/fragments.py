"""Recurrent weights as the kernel keeps them in registers: scaled float16 fragments."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jseq._src.backends.cuda.plan import WARPS, Plan


def scale_for(values: Array, axes: tuple[int, ...], at_least: float) -> Array:
    """The power of two that takes the largest finite value to between 2**14 and 2**15."""
    largest = jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max(axes, initial=at_least)
    exponent = lax.bitcast_convert_type(largest, np.int32) >> 23
    return lax.bitcast_convert_type((127 + 14 + 127 - exponent) << 23, np.float32)


def pack(plan: Plan, recurrent: Array) -> tuple[Array, Array]:
    """`[N, H, G*H]` in the order of each thread's registers, and what undoes each one's scale."""
    recurrent = recurrent.astype(np.float32)
    scale = scale_for(recurrent, (1, 2), at_least=2.0**-80)
    count, hidden, team, groups = len(recurrent), plan.hidden, plan.team, plan.units // 16
    (tiles, depth), splits = plan.tiles, WARPS // groups
    height = 16 * (tiles * WARPS if plan.backward else splits * depth)
    u = (recurrent * scale[:, None, None]).reshape(count, hidden, plan.gates, hidden)
    u = jnp.pad(u, ((0, 0), (0, height - hidden), (0, 0), (0, team * plan.units - hidden)))
    # `astype` and back would be simplified away on a GPU. Below 2**-14 this gives 0, and the second
    # term then holds the whole value.
    high = lax.reduce_precision(u, 5, 10)
    u = jnp.stack([u] if plan.terms == 1 else [high, u - high]).astype(np.float16)
    # Lane (g, q) holds in register (k, m) the pair e of output 8m + g and input 4q + 2k + e. The
    # other axes are term t, cell n, gate z, block p, group r, warp w, tile a, split s and depth d.
    columns = plan.gates, team, groups
    if plan.backward:
        u = u.reshape(plan.terms, count, tiles, WARPS, 2, 8, *columns, 4, 2, 2)
        u = jnp.einsum("tnawmgzprqke->npwarztgqkme", u)
    else:
        u = u.reshape(plan.terms, count, splits, depth, 4, 2, 2, *columns, 2, 8)
        u = jnp.einsum("tnsdqkezprmg->npsrdztgqkme", u)
    return u.reshape(count, -1), 1 / scale
