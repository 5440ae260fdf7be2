"""Array operations and control flow as machine code, against the plain scan.

The sizes lie either side of a vector, of a block of rows, and of what is kept in registers.
"""

import contextlib
import functools
import re
from unittest import mock

import emulated
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import run_python
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jseq
from jseq._src.backends.costs import Way
from jseq._src.backends.machine import call, control, program
from jseq._src.loops import memory

pytestmark = pytest.mark.cpu

# Rows and widths. With no rows, the step is not mapped.
SIZES = [
    *((None, 3), (None, 17), (None, 33), (None, 70), (1, 5), (2, 32), (3, 3), (3, 40)),
    *((17, 17), (17, 4), (33, 33), (33, 15), (100, 2), (100, 35)),
]
STEPS = 4


def as_machine_code(f, *arrays):
    with mock.patch.object(call, "run", wraps=call.run) as run:
        results = jax.jit(jseq.fuse(f, implementation=Way.MACHINE_CODE))(*arrays)
    assert run.called
    return results


def code_of(f, *arrays):
    """That of its last loop."""
    with mock.patch.object(call, "run", wraps=call.run) as run:
        jax.jit(jseq.fuse(f, implementation=Way.MACHINE_CODE)).lower(*arrays)
    return run.call_args.args[0]


def assert_as_plain(f, *arrays):
    got = as_machine_code(lambda *a: f(*a), *arrays)
    for a, b in zip(*map(jax.tree.leaves, (got, jax.jit(f)(*arrays))), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        if b.dtype.kind == "f":
            scale = abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(a, b, 0, 500 * np.finfo(b.dtype).eps * scale, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


def drawn(rows, width, dtype=np.float32):
    """A state, inputs, and integers from a little below 0 to a little above the width."""
    rng, rows = np.random.default_rng(0), () if rows is None else (rows,)
    h, xs = (rng.normal(size=(*time, *rows, width)).astype(dtype) for time in [(), (STEPS,)])
    return h, xs, rng.integers(-3, width + 3, (STEPS, *rows)).astype(np.int32)


# Each takes one row's state, input and integer, and the time. It gives a new state and any outputs.


def layouts(h, x, n, t):
    one, size = np.int64(1), len(h)  # JAX leaves NumPy's integers in a primitive's parameters.
    pair = jnp.stack([h, x])
    return jnp.roll(h, 1) + x[::-1], (
        lax.slice(h, [one], [np.int64(size)], [one + 1]),
        jnp.split(x, [1, 2]),
        lax.pad(h, x[0], [(one, one + 1, one)]),
        lax.pad(pair, x[0], [(1, -1, 0), (-1, 2, 2)]),
        pair.T.reshape(2, size) * pair,
        jnp.tile(h, 2)[1:] + jnp.arange(2 * size - 1),
        jnp.concatenate([h[:0], x, h[:1]]),
    )


def reductions(h, x, n, t):
    outer, bits = h[:, None] * x, (x * 100).astype(np.int32)
    return jnp.tanh(x + outer.mean(0)), (
        *(outer.max(1), outer.min(), outer.sum(1), (1 + x / 50).prod()),
        *((x[:, None] * x).argmax(0), x.argmin(), (x > 1).argmax(), jnp.cumsum(x)),
        *((x > -2).all(), (x[:, None] > x + 1).any(0), lax.reduce_xor(bits, [0])),
        *(bits.astype(np.uint8).max(), bits.astype(np.int16).min()),
    )


def products(h, x, n, t):
    w = np.sin(np.arange(len(h) ** 2, dtype=h.dtype)).reshape(len(h), -1) / len(h)
    outer, bits = h[:, None] * x[:5], (x * 9).astype(np.int32)
    return jnp.tanh(h @ w + w @ x), (
        h @ x,
        outer.T @ outer,
        w @ outer,
        bits @ bits,
        (x > 0) @ (w > 0),
    )


def windows(h, x, n, t):
    part = lax.dynamic_slice(h, [n], [2])
    h = lax.dynamic_update_slice(h, x[:2] + part, [t * 9 - 4])
    return lax.dynamic_update_slice(h, h[1:], [n]), (part, lax.dynamic_slice(x, [t], [len(x) - 1]))


def views_of_what_is_overwritten(h, x, n, t):
    flipped, doubled, same = h[::-1], 2 * h, h.reshape(1, -1)
    h = h.at[t].set(x[0]).at[n].add(1.0)
    return h.at[1:].add(h[:-1] / 2), (flipped, doubled, same, h, h)


def reversed_in_place(h, x, n, t):
    return h[::-1] + h * x, ()


def inner_loops(h, x, n, t):
    swapped = lax.fori_loop(0, 3, lambda k, c: (c[1].at[k].add(1.0), c[0][::-1]), (h + 1, x * 2))
    both = jnp.sin(h)  # It is the carry and a constant.
    both = lax.fori_loop(0, 3, lambda k, c: c.at[k].set(both[k - 1] + c[0]), both)
    twice = lax.fori_loop(0, 2, lambda k, c: (c[0].at[k].mul(2.0), c[1] + c[0]), (x + h,) * 2)
    fresh = lax.scan(lambda c, k: (c, (x * 3).at[0].add(1.0).at[k].add(c)), 1.0, jnp.arange(3))[1]
    total, partial = lax.scan(lambda c, a: (c + a, c), h[0], x, reverse=True)
    return swapped[0] / 2, (swapped, both, twice, fresh, total, partial)


def branches(h, x, n, t):
    options = [
        lambda a, b: (b, a),
        lambda a, b: (a.at[n].set(b[0]), a),
        lambda a, b: (a[::-1], a + b),
        lambda a, b: (b.at[0].add(1.0),) * 2,
    ]
    a, b = lax.switch(t, options, jnp.cumsum(h) / len(h), jnp.roll(x, 1))
    return lax.cond(t % 2, lambda a: a.at[1].set(0.0), lambda _: b, a), (
        b,
        lax.switch(n, options, h, x),
    )


def while_loops(h, x, n, t):
    def counted(a, count):
        step = lambda c: (c[0][::-1].at[c[1]].add(1.0) / 2, c[1] + 1, ~c[2])  # noqa: E731
        return lax.while_loop(lambda c: c[1] < count % 4, step, (a, 0, a > 0))

    def halved(a):
        return lax.while_loop(lambda c: c[1], lambda c: (c[0] / 2, c[0] > 1), (a, a > 0))

    nested = jax.vmap(counted, (None, 0))(x, n + jnp.arange(3))
    return counted(h + x, n)[0], (counted(x, t), nested, jax.vmap(halved)(9 * x))


def flags_and_bytes(h, x, n, t):
    flags, small = (x > 0).at[n].set(True), (x * 30).astype(np.int8)
    return jnp.where(flags[::-1], h, x), (
        *(flags, flags[n], jnp.roll(flags, t), flags.at[jnp.stack([n, t])].max(x[:2] > 0)),
        *(small[::-2], small[n], small.at[n].add(100), small.astype(np.uint16)[::-1]),
    )


def nothing(h, x, n, t):
    same, none = lax.scan(lambda c, a: (c + a, c), h, jnp.zeros((0, len(h)), h.dtype))
    empty = lax.fori_loop(0, 2, lambda _, c: c + 1, x[:0])
    return same + none.sum(0) + x, (none, empty, h.at[n + jnp.arange(0)].set(empty))


def keys(h, x, n, t):
    several = jax.random.split(jax.random.fold_in(jax.random.key(0), n), len(h))
    return h + jax.random.uniform(several[t], h.shape, h.dtype), jax.random.key_data(several[n])


def functions_side_by_side(h, x, n, t):
    a, b, c = jnp.exp(-abs(x[0])), jnp.exp(x[1]), jnp.sin(x[:2])
    h = h.at[n].set(jnp.exp(a - jnp.exp(x[0] * 0)))
    same = jnp.tanh(x[2]), jnp.tanh(x[2]), jnp.log(b), jnp.log(jnp.exp(h[0]) + a)
    return jnp.tanh(h + x), (same, c, jnp.sin(1e7 * jnp.sign(x[1:3])), jnp.sin(b), jnp.exp(h[:2]))


def reading_back(h, x, n, t):
    def write(k, a):
        a = a.at[k + 1].set(a[k] / 2 + a[k - 1] / 4 + x[0])
        return lax.cond(k % 7 == t, lambda a: a[::-1], lambda a: a.at[n].add(a[n + 1] / 9), a)

    def twice(k, a):
        return lax.fori_loop(k, k + t, write, a.at[k].set(a[k - 1] + 1))

    h = lax.fori_loop(-3, len(h) + 2, write, h)
    return lax.fori_loop(0, 4, twice, h), (h[-1], lax.fori_loop(0, n, write, x))


ROW_STEPS = [
    *(layouts, reductions, products, windows, views_of_what_is_overwritten, reversed_in_place),
    *(inner_loops, branches, while_loops, flags_and_bytes, nothing, keys),
    *(functions_side_by_side, reading_back),
]


def scanned(step):
    def f(h, xs, ns):
        each = jax.vmap(step, (0, 0, 0, None)) if h.ndim > 1 else step
        return lax.scan(lambda h, x: each(h, *x), h, (xs, ns, jnp.arange(STEPS, dtype=np.int32)))

    return f


@pytest.mark.quick(10)
@pytest.mark.parametrize("rows, width", SIZES)
@pytest.mark.parametrize("step", ROW_STEPS)
def test_steps(step, rows, width):
    assert_as_plain(scanned(step), *drawn(rows, width))


@pytest.mark.parametrize("step", [layouts, views_of_what_is_overwritten])
def test_an_array_in_memory(step):
    assert_as_plain(scanned(step), *drawn(17, 35))


@pytest.mark.parametrize("step", [functions_side_by_side, reading_back])
def test_one_row(step):
    assert_as_plain(scanned(step), *drawn(None, 35))


@pytest.mark.parametrize("read, written, runs_on", [(0, 1, "machine code"), (0, 0, "scan")])
def test_only_a_buffer_that_is_read_back_takes_a_scalar_loop_off_the_scan(read, written, runs_on):
    def f(x):
        return lax.fori_loop(0, 9999, lambda t, x: x.at[t + written].set(x[t + read] ** 2), x)

    (row,) = jseq.explain(jseq.fuse(f), np.ones(10_000, "f4"))
    assert row.forward.runs_on == runs_on or jax.__version_info__ < (0, 12)


@pytest.mark.quick(4)
@pytest.mark.parametrize("dtype", ["f4", "f8", "?", "i2", "c8"])
@pytest.mark.parametrize(
    "shape", [(2, 3), (3, 1, 7), (3, 2, 0), (19, 9), (37, 5, 3), (70, 33, 2, 2)]
)
def test_rows_that_come_before_time(shape, dtype):
    def f(xs, unused, ys):
        step = lambda h, x: (jnp.where(x[0] == x[2], h, x[0]), (h, x[2]))  # noqa: E731
        return lax.scan(step, xs[0], (xs, unused, ys))

    xs, ys = np.random.default_rng(0).integers(0, 3, (2, *shape)).astype(dtype)
    with jax.enable_x64():
        assert_as_plain(jax.vmap(f, (0, 0, 1)), xs, ys, ys.swapaxes(0, 1))


def test_xla_does_not_transpose_rows_that_come_before_time():
    def f(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(w * h + x), None), w, xs)[0].sum()

    arrays = np.ones((40, 3), "f4"), np.float32(np.random.default_rng(0).normal(size=(40, 50, 3)))
    for g in jax.vmap(f), jax.vmap(jax.grad(f)), jax.grad(lambda *a: jax.vmap(f)(*a).sum()):
        assert_as_plain(g, *arrays)
        fused = jax.jit(jseq.fuse(g, implementation=Way.MACHINE_CODE))
        assert not re.search(
            r"f32\[50,\S* (transpose|copy)", fused.lower(*arrays).compile().as_text()
        )


def summed(values):
    return lax.scan(lambda total, a: (0.5 * total + a, None), values[0], values)[0]


# Each takes a ring, a place in it and a new number, and gives the next ring and a y.
RINGS = {
    "read first": lambda r, t, x: (r.at[t % len(r)].set(x + r[t // 2]), r[t - 3]),
    "read after": lambda r, t, x: (new := r.at[t].add(x), new[t // 2] * new.sum()),
    "read back": lambda r, t, x: (r.at[t].set(r[t - 1] / 2 + x), x),
    "old one kept": lambda r, t, x: (new := r.at[t % 7].set(x), (r, new - r)),
    "a slice of itself": lambda r, t, x: (lax.dynamic_update_slice(r, r[2:7] + x, (t,)), r[::-1]),
    "several places": lambda r, t, x: (r.at[t * jnp.arange(3) % 13].add(r[:3] / 4 + x), r[0]),
    "in a branch": lambda r, t, x: (
        r.at[t].set(x),
        lax.cond(t % 2, lambda: r.at[t // 2].set(0), lambda: 2 * r),
    ),
    "in an inner loop": lambda r, t, x: (
        new := r.at[t].set(summed(r) / 3),
        lax.fori_loop(0, 3, lambda k, r: r.at[k + t].add(x), new),
    ),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("rows, width", [(None, 12), (None, 32), (5, 16), (50, 20)])
@pytest.mark.parametrize("ring", RINGS)
def test_a_small_ring_buffer_is_updated_in_memory(ring, rows, width):
    def one(first, xs):
        def step(state, x):
            new, y = RINGS[ring](*state, x)
            return (new, state[1] + 1), y

        return lax.scan(step, (first, 0), xs)

    f, rng = one if rows is None else jax.vmap(one), np.random.default_rng(0)
    arrays = [rng.standard_normal((rows, n) if rows else n, np.float32) for n in (width, 40)]
    with mock.patch.object(control, "Home", wraps=control.Home) as home:
        assert_as_plain(f, *arrays)
    assert any(memory.is_pinned for one in home.call_args_list for memory in one.args[1:] if memory)

    def loss(*arrays):
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(f(*arrays)))

    assert_as_plain(jax.grad(loss, (0, 1)), *arrays)


def test_a_permutation_of_another_primitive_is_no_transposition():
    shuffle = Primitive("shuffle")
    shuffle.def_abstract_eval(lambda a, **_: a)
    mlir.register_lowering(shuffle, lambda _, a, **__: [a])
    piled = jax.vmap(lambda x: lax.scan(lambda h, x: (h + x,) * 2, 0.0, x)[1])
    assert_as_plain(lambda x: piled(2 * shuffle.bind(x, permutation=True)), drawn(40, 5)[0])


def test_one_mapped_loop_reads_anothers_ys_as_they_were_written():
    def smoothed(x):
        return lax.scan(lambda h, x: (0.5 * h + x,) * 2, 0.0, x)[1]

    twice = jax.vmap(lambda x: smoothed(jnp.tanh(smoothed(x))))
    x = np.random.default_rng(0).standard_normal((40, 50), np.float32)
    with mock.patch.object(call, "run", wraps=call.run) as run:
        assert_as_plain(twice, x)
    assert [one.args[1][-1].shape for one in run.call_args_list] == [(40, 50), (50, 40)]


@pytest.mark.quick(2)
@pytest.mark.parametrize("rows, width", [(None, 35), (19, 5)])
@pytest.mark.parametrize("step", ROW_STEPS)
def test_float64(step, rows, width):
    with jax.enable_x64():
        assert_as_plain(scanned(step), *drawn(rows, width, np.float64))


@pytest.mark.quick(3)
@pytest.mark.parametrize("rows, width, spare_bytes", [(19, 3, 1 << 20), (40, 5, 0), (17, 17, 0)])
@pytest.mark.parametrize("step", ROW_STEPS)
def test_rows_that_meet_at_each_step(step, rows, width, spare_bytes):
    def f(h, xs, ns):
        def together(h, x):
            h, ys = jax.vmap(step, (0, 0, 0, None))(h, *x)
            return h - h.max() / 9, ys

        return lax.scan(together, h, (xs, ns, jnp.arange(STEPS, dtype=np.int32)))

    with (
        mock.patch.object(memory, "SPARE_BYTES", spare_bytes),
        mock.patch.object(program, "_long_axis", return_value=rows),
    ):
        assert_as_plain(f, *drawn(rows, width))


def test_rows_that_meet_still_fill_the_vectors():
    def f(h):
        return lax.scan(lambda h, _: (jnp.tanh(h - h.max()), None), h, length=50)

    tall, wide = (code_of(f, np.zeros(shape, "f4")).work for shape in [(128, 2), (2, 128)])
    assert tall["instructions"] == pytest.approx(wide["instructions"], rel=0.1)


@pytest.mark.quick(2)
@pytest.mark.parametrize("step", ROW_STEPS)
def test_operands_that_are_read_where_they_lie(step):
    with mock.patch.object(memory, "SPARE_BYTES", 0):
        assert_as_plain(scanned(step), *drawn(19, 34))


@emulated.needed
@pytest.mark.quick(2)
@pytest.mark.parametrize("rows, width", [(None, 35), (3, 3), (19, 33)])
@pytest.mark.parametrize("step", ROW_STEPS)
def test_on_arm(step, rows, width):
    with emulated.on_arm():
        assert_as_plain(scanned(step), *drawn(rows, width))


@emulated.needed
@pytest.mark.quick(1)
@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "f4", "f8"])
@pytest.mark.parametrize("rows, width", [(3, 3), (3, 5), (19, 2), (19, 9)])
def test_transposing_on_arm(rows, width, dtype):
    def f(xs):
        return lax.scan(lambda h, x: (x, h), xs[0], xs)

    with jax.enable_x64(), emulated.on_arm():
        xs = np.random.default_rng(0).integers(0, 3, (rows, 3, width)).astype(dtype)
        assert_as_plain(lambda xs: (jax.vmap(f)(xs), f(xs.reshape(3, rows, width))), xs)


@pytest.mark.quick(3)
@pytest.mark.parametrize(
    "rows, width, is_on_arm",
    [(None, 40, False), (19, 3, False), pytest.param(7, 40, True, marks=emulated.needed)],
)
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_wild_indices(dtype, rows, width, is_on_arm):
    """Against NumPy, since XLA wraps some unsigned indices round."""
    ends = np.iinfo(dtype)
    wild = [0, 1, width - 1, width, ends.max, ends.max // 2 + 1, ends.min, max(ends.min, -1)]
    h, xs, _ = drawn(rows, width)
    ns = np.random.default_rng(0).choice(np.array(wild, dtype), (*xs.shape[:-1], 3))
    reads, writes = (
        lax.GatherDimensionNumbers((), (0,), (0,)),
        lax.ScatterDimensionNumbers((), (0,), (0,)),
    )

    def step(h, x, n, _):
        modes = "clip", "fill", "promise_in_bounds"
        read = [lax.gather(x, n[:, None], reads, (1,), mode=m, fill_value=7) for m in modes]
        return h, (read, [lax.scatter_add(x, n[:, None], h[:3], writes, mode=m) for m in modes])

    with jax.enable_x64(), emulated.on_arm() if is_on_arm else contextlib.nullcontext():
        read, written = jax.tree.map(np.asarray, as_machine_code(scanned(step), h, xs, ns)[1])
    near = ns.astype(object).clip(0, width - 1).astype(int)
    is_within, clipped = ns.astype(object) == near, np.take_along_axis(xs, near, -1)
    np.testing.assert_array_equal(read, [clipped, np.where(is_within, clipped, 7), clipped])
    added = (near[..., None] == np.arange(width)) * h[..., :3, None]
    dropped = xs + (added * is_within[..., None]).sum(-2)
    np.testing.assert_allclose(written, [xs + added.sum(-2), dropped, dropped], atol=1e-5)


# Each takes the numbers of the rows and an integer for each, and gives an index of a [B, 5, B].
OWN_ROWS = {
    "own": lambda b, n: (b, n),
    "last": lambda b, n: (n % 5, n, b),
    "twice": lambda b, n: (b, n, b),
    "in a column": lambda b, n: (b[:, None], n[:, None] + jnp.arange(2)),
    "in a line": lambda b, n: (b[None], slice(None), n[:3, None]),
    "fewer": lambda b, n: (jnp.arange(len(b) - 1), n[1:]),
    "more": lambda b, n: (jnp.arange(len(b) + 1), n[0]),
    "the first": lambda b, n: (jnp.arange(1), n),
    "reversed": lambda b, n: (b[::-1], n),
    "chosen": lambda b, n: (jnp.where(b < 2, n, b), n),
}


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", OWN_ROWS)
def test_an_index_that_counts_the_rows(name):
    def step(h, n):
        index = OWN_ROWS[name](jnp.arange(len(h)), n)
        return h.at[index].add(h[index] + 1), h.at[index].get(mode="fill", fill_value=7)

    h = np.arange(19 * 5 * 19, dtype=np.int32).reshape(19, 5, 19)
    assert_as_plain(lambda h, ns: lax.scan(step, h, ns), h, drawn(19, 5)[2])


def test_rows_that_index_themselves_go_through_the_loop_apart():
    def step(h, n):
        index = jnp.arange(len(h)), n
        return h.at[index].set(h[index] + 1), None

    h, _, ns = drawn(160, 5)
    with mock.patch.object(call, "run", wraps=call.run) as run:
        assert_as_plain(lambda h, ns: lax.scan(step, h, ns), h, ns)
    assert run.call_args.kwargs["tasks"] > 1


# Each takes a total of the shape of one row, and all the rows' inputs and integers.
SUMS = {
    "piled up": lambda total, x, n: (0.5 * total + x.sum(0) + 1, (x.sum(), x.T @ x)),
    "squared": lambda total, x, n: (total + x.sum(0) ** 2, total.max()),
    "fed back": lambda total, x, n: (total + x.mean(0), x * total),
    "of a constant": lambda total, x, n: (total + jnp.broadcast_to(x[0, 0], x.shape).sum(0), x),
    "of integers": lambda total, x, n: (total, (n.sum() * 3 - 1, (n @ n).astype(np.int8), x)),
    "halved integers": lambda total, x, n: (total, (n.sum() // 2, x)),
    "of flags": lambda total, x, n: (total, (n > 0) @ (x > 1)),
    "scattered": lambda total, x, n: (total.at[n].add(x[:, 0]), total),
    "scattered into itself": lambda total, x, n: (total, (a := x[:, 0]).at[n].add(a)),
    "rearranged": lambda total, x, n: (
        jnp.roll(total, 1).at[0].set(x.sum()),
        jnp.pad(total, 1, constant_values=2),
    ),
    "in a branch": lambda total, x, n: (
        lax.cond(lax.iota(np.int32, 2)[1] > 0, lambda: total + x.sum(0), lambda: 0 * total + 1),
        lax.fori_loop(0, 3, lambda k, c: c + k * x.sum() + 1, x.dtype.type(2)),
    ),
    "steering": lambda total, x, n: (lax.cond(n.sum() % 2, lambda: total + 1, lambda: total), x),
}


@pytest.mark.parametrize(
    "rows, width",
    [(19, 3), *(pytest.param(*a, marks=pytest.mark.full) for a in [(3, 3), (33, 33), (300, 5)])],
)
@pytest.mark.parametrize("name", SUMS)
def test_sums_over_rows(name, rows, width):
    h, xs, ns = drawn(rows, width)
    assert_as_plain(lambda *a: lax.scan(lambda c, x: SUMS[name](c, *x), a[0], a[1:]), h[0], xs, ns)


@pytest.mark.quick(1)
@pytest.mark.parametrize("size", [3, 17, 33])
def test_sizes_that_coincide(size):
    h, xs, _ = drawn(size, size)
    for step in (lambda h, x: h.T + x, lambda h, x: h @ h / size + x, lambda h, x: x + h.sum(1)):
        assert_as_plain(lambda h, xs: lax.scan(lambda *a: (jnp.tanh(step(*a)),) * 2, h, xs), h, xs)  # noqa: B023


def tangle(seed):
    """A random loop of views, writes, sums and control flow, and its operands.

    It is on integers, which wrap round, so that any order of a sum gives the same bits.
    """
    rng = np.random.default_rng(seed)
    rows, width = (int(rng.choice([1, 2, 3, 5, 17, 19, 33, 40])) for _ in range(2))
    is_mixed = seed % 4 == 0  # Otherwise it has rows.

    def step(rng, carry, others, t, depth=0):
        """`carry` has two arrays with rows, and two totals of the shape of a row."""
        arrays, totals = [*others, *carry[:2]], list(carry[2:])
        pick = lambda options: options[rng.integers(len(options))]  # noqa: E731

        def inner(c, t, own):
            return step(
                np.random.default_rng(own), c, arrays[own % len(arrays) :][:2], t, depth + 1
            )

        for _ in range(rng.integers(1, 7 - depth)):
            a, b, s, u = pick(arrays[-3:]), pick(arrays), pick(totals[-2:]), pick(totals)
            n, own, first = b[:, 0] % (width + 2) - 1, int(rng.integers(1 << 30)), (a, b, s, u)
            if depth < 2 and rng.random() < 0.25:
                again = functools.partial(inner, own=own)
                other = functools.partial(inner, own=own + 1)
                made = pick(CONTROL_FLOW)(again, other, first, t)
                arrays, totals = arrays + list(made[:2]), totals + list(made[2:])
            elif rng.random() < 0.35:
                totals.append(pick(OF_TOTALS)(s, u, a, n, t))
            else:
                arrays.append(pick(OF_ROWS + MIXING * is_mixed)(a, b, s, n, t))
        return arrays[-1], pick(arrays), totals[-1], pick(totals)

    def f(carry, xs):
        def outer(carry, x):
            *results, y, total = (
                *(new := step(np.random.default_rng([seed, 1]), carry, [x[0]], x[1])),
                *[new[1::2], carry[::2]][seed % 3 == 0],
            )
            return tuple(results), (y, total)

        return lax.scan(outer, carry, (xs, jnp.arange(3)), reverse=seed % 5 == 0)

    draw = lambda *shape: rng.integers(-99, 99, shape, np.int32)  # noqa: E731
    return f, (draw(rows, width), draw(rows, width), draw(width), draw(width)), draw(3, rows, width)


def for_each_row(a, n):
    step = lambda c: (c[0].at[c[1]].add(c[0][-1])[::-1], c[1] + 1)  # noqa: E731
    return lax.while_loop(lambda c: c[1] < n % 3, step, (a, 0))[0]


OF_ROWS = [
    lambda a, b, s, n, t: a + b,
    lambda a, b, s, n, t: a * 3 - t,
    lambda a, b, s, n, t: a[:, ::-1],
    lambda a, b, s, n, t: jnp.where(a > b, a, b[:, ::-1]),
    lambda a, b, s, n, t: a.at[:, t].set(b[:, -1]),
    lambda a, b, s, n, t: a.at[:, 1:].add(b[:, :-1]),
    lambda a, b, s, n, t: a[:, None].at[:, 0, t].add(1)[:, 0],
    lambda a, b, s, n, t: lax.dynamic_update_slice(a, b[:, -2:], (0, t)),
    lambda a, b, s, n, t: jax.vmap(lambda a, n: a.at[n].add(5))(a, n),
    lambda a, b, s, n, t: jnp.take_along_axis(a, b % 50, 1, mode="clip"),
    lambda a, b, s, n, t: jnp.roll(a, 1, 1) - b.max(1, keepdims=True),
    lambda a, b, s, n, t: jnp.broadcast_to(a[:, t, None], a.shape),
    lambda a, b, s, n, t: a + lax.broadcasted_iota(np.int32, a.shape, 0),
    lambda a, b, s, n, t: jnp.cumsum(a, 1),
    lambda a, b, s, n, t: jax.vmap(for_each_row)(a, n),
]
MIXING = [
    lambda a, b, s, n, t: a + s,
    lambda a, b, s, n, t: a[::-1],
    lambda a, b, s, n, t: a.T.reshape(a.shape),
    lambda a, b, s, n, t: a.reshape(a.shape[::-1]).T,
    lambda a, b, s, n, t: a.ravel().at[t].add(1).reshape(a.shape),
    lambda a, b, s, n, t: a.at[n].add(b),
    lambda a, b, s, n, t: a.at[t].set(s),
    lambda a, b, s, n, t: a[n],
    lambda a, b, s, n, t: a @ (b.T @ a),
]
OF_TOTALS = [
    lambda s, u, a, n, t: s + a.sum(0),
    lambda s, u, a, n, t: s - n @ a,
    lambda s, u, a, n, t: s * t + u + 1,
    lambda s, u, a, n, t: s.at[n].add(a[:, 0]),
    lambda s, u, a, n, t: s.at[t].set(u[0]),
    lambda s, u, a, n, t: s.at[t].add(7),
    lambda s, u, a, n, t: s[::-1],
    lambda s, u, a, n, t: jnp.pad(s, (1, 0), constant_values=3)[:-1],
    lambda s, u, a, n, t: jnp.where(t > 0, s, u.sum()),
    lambda s, u, a, n, t: jnp.arange(len(s)) + t,
]
CONTROL_FLOW = [
    lambda f, g, c, t: lax.cond(t % 2, f, g, c, t),
    lambda f, g, c, t: lax.cond(t > 0, f, lambda c, _: c, c, t),
    lambda f, g, c, t: lax.fori_loop(0, 2, lambda k, c: f(c, k), c),
    lambda f, g, c, t: lax.fori_loop(0, 2, lambda _, c: f(c, t), c),
    lambda f, g, c, t: lax.fori_loop(0, t, lambda k, c: f(c, k), c),
    lambda f, g, c, t: [
        a[0] for a in lax.scan(lambda c, k: (f(c, k), c), c, t + jnp.arange(2), reverse=True)[1]
    ],
]


@pytest.mark.quick(6)
@pytest.mark.parametrize("seed", range(60))
def test_tangles(seed):
    assert_as_plain(*tangle(seed))


@pytest.mark.parametrize("scale", [jnp.divide, lambda total, zero: total * (1 / zero)])
def test_a_sum_over_rows_becomes_infinite_and_not_nan(scale):
    def f(x, zero):
        return lax.scan(lambda h, x: (h + x, scale((h + x).sum(), zero)), x[0], x)[1]

    x = np.tile(np.float32([3, -1]), (3, 20))
    np.testing.assert_array_equal(as_machine_code(f, x, np.float32(0)), np.inf)


@pytest.mark.parametrize("width", [3, 50])
def test_the_gradient_of_look_ups_costs_only_the_elements_that_they_read(width):
    def loss(table, steps=9):
        def step(h, t):
            looked_up = table[t] * table[(3 * t) % 9] + table[jnp.stack([t, t])].sum(0)
            return jnp.tanh(h.sum() + looked_up), None

        return lax.scan(step, table[0], jnp.arange(steps))[0].sum()

    def work(rows, steps):
        table = jax.ShapeDtypeStruct((rows, width), np.float32)
        return code_of(lambda a: jax.grad(loss)(a, steps), table).work["instructions"]

    assert_as_plain(jax.grad(loss), np.float32(np.random.default_rng(0).random((9, width)) / width))
    assert work(1000, 90) - work(1000, 9) == pytest.approx(work(100, 90) - work(100, 9))


def test_a_gradient_does_not_repeat_normal_draws():
    def loss(scale, key):
        def step(state, _):
            key, now = jax.random.split(state[1])
            return (jnp.tanh(state[0] + scale * jax.random.normal(now, (2,))), key), None

        return lax.scan(step, (scale, key), length=9)[0][0].sum()

    f, keys = jax.vmap(jax.grad(loss)), jax.random.split(jax.random.key(0), 19)
    assert_as_plain(f, drawn(19, 2)[0], keys)
    assert not any("fshl" in line for line in code_of(f, drawn(19, 2)[0], keys).lines)


def test_the_shares_of_a_large_total_count_against_the_bound_on_memory():
    def f(total, ns):
        return lax.scan(lambda total, n: (total.at[n].add(1.0), None), total, ns)

    types = jax.ShapeDtypeStruct((2_000_000,), "f4"), jax.ShapeDtypeStruct((100_000, 64), "i4")
    text = jax.jit(jseq.fuse(f)).lower(*types).as_text()
    assert all(int(size) < 64 << 20 for size in re.findall(r"scratch_bytes = (\d+)", text))


def test_an_endless_loop_in_a_step_that_never_runs():
    script = """
import jax, jseq
from jax import lax
from jseq._src.backends.costs import Way

def f(count, stride):
    inner = lambda: lax.while_loop(lambda n: n < 10, lambda n: n + stride, 0)
    return lax.while_loop(lambda n: n < count, lambda n: n + inner(), 0)

print(jax.jit(jseq.fuse(f, implementation=Way.MACHINE_CODE))(0, 0))
"""
    assert run_python("-c", "import signal; signal.alarm(15)" + script).strip() == "0"


@pytest.mark.full
def test_the_same_bits_on_any_number_of_threads():
    script = """
import hashlib, jax, jseq, numpy as np
from jseq._src.backends.costs import Way

def loss(w, xs):
    return jax.lax.scan(lambda h, x: (jax.numpy.tanh(h @ w + x),) * 2, xs[0], xs)[1].sum()

rng = np.random.default_rng(0)
arrays = np.float32(rng.normal(size=(3, 3))), np.float32(rng.normal(size=(500, 333, 3)))
f = jax.jit(jax.grad(jseq.fuse(loss, implementation=Way.MACHINE_CODE), (0, 1)))
print({hashlib.sha1(b"".join(a.tobytes() for a in f(*arrays))).hexdigest() for _ in range(5)})
"""
    printed = {run_python("-c", script, JSEQ_NUM_THREADS=n).splitlines()[-1] for n in "123"}
    assert len(printed) == 1 and "," not in printed.pop()


def test_a_quotient_of_constants_is_rounded_once():
    def step(n, _):
        return n + (jnp.float32(41) / 41).astype(int), (jnp.float32(20.5) * 2 / 41).astype(int)

    last, ys = as_machine_code(lambda n: lax.scan(step, n, length=3), 0)
    assert last == 3 and (ys == 1).all()


def test_a_sort_keeps_every_bit_of_what_it_moves():
    def step(_, bits):
        values = lax.sort((-jnp.arange(len(bits)), bits.view(np.float32)), num_keys=1)[1]
        return None, values.view(np.uint32)

    bits = np.uint32([[1, 0x80000002, 0x7F800001, 0xFFC00000, 0x80000000]] * 2)
    got = as_machine_code(lambda bits: lax.scan(step, None, bits)[1], bits)
    np.testing.assert_array_equal(got, bits[:, ::-1])


@pytest.mark.parametrize("dtype, size", [("f4", 40), ("f4", 257), ("f8", 33)])
@pytest.mark.parametrize("function", [jnp.log, jnp.tanh, lambda a: a**1.3])
def test_equal_arguments_give_equal_results_wherever_they_are(function, dtype, size):
    def f(q, xs):
        def step(q, x):
            stored = function(q := 0.5 * q + x)
            return q, (stored, function(q[::-1]).max(), function(q[0]))

        return lax.scan(step, q, xs)[1]

    with jax.enable_x64(dtype == "f8"):
        arguments = np.ones(size, dtype), np.linspace(0.1, 1, 300, dtype=dtype)
        stored, *others = jax.jit(jseq.fuse(f, implementation=Way.MACHINE_CODE))(*arguments)
        assert (np.column_stack([stored, *others]) == np.asarray(stored)[:, :1]).all()
