"""`explain` says what runs each recurrence, and what stands in the way."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from harness import compilations, problem
from jax import lax
from loops.small_loops import H, W, X, gradient_of, rnn, ways_in

import jseq

pytestmark = pytest.mark.cpu
WIDE = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((96, 96), (50, 16, 96), (16, 96))]


def line_of(function, offset=1):
    return f"{inspect.getsourcefile(function)}:{function.__code__.co_firstlineno + offset}"


def passes(row):
    return row.forward.runs_on, row.backward.runs_on


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_fused_loop_has_one_row_with_its_line_and_sizes(differentiated):
    f = gradient_of(jseq.fuse(rnn)) if differentiated else jseq.fuse(rnn)
    with compilations() as found:
        (row,) = report = jseq.explain(f, *WIDE)
    assert not found
    assert (row.where, row.sizes) == (line_of(rnn), "T=50, state f32[16,96]")
    assert passes(row) == ("kernel", "kernel") and row.is_differentiated == differentiated
    assert min(row.forward.expected_gain, row.backward.expected_gain) > 1.3
    assert f"kernel, {row.backward.expected_gain:.1f}x" in str(report).splitlines()[1]


@pytest.mark.parametrize("width, rows", [(1, 1), (3, 2), (8, 1), (8, 64), (64, 1), (64, 64)])
@pytest.mark.parametrize("f", [lambda f: f, gradient_of], ids=["values", "gradients"])
def test_it_names_what_the_program_holds(f, width, rows):
    shapes = (width, width), (100, rows, width), (rows, width)
    args, f = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes], f(jseq.fuse(rnn))
    (row,) = jseq.explain(f, *args)
    assert {row.forward.runs_on} - {"scan"} == {w.value for w in ways_in(jax.jit(f).lower(*args))}


def test_a_scan_outside_fuse_is_listed():
    (row,) = jseq.explain(gradient_of(rnn), *WIDE)
    assert passes(row) == ("scan", "scan")
    assert "outside jseq.fuse and without jseq.enable" in str(row)
    assert "which would speed it up" in str(jseq.explain(rnn, *WIDE))
    assert "which would leave it so" in str(jseq.explain(lax.scan, awkward_step, H, X))


def test_it_does_not_matter_where_grad_stands():
    inside, outside = gradient_of(jseq.fuse(rnn)), jseq.fuse(gradient_of(rnn))
    assert list(jseq.explain(inside, *WIDE)) == list(jseq.explain(outside, *WIDE))


def test_a_while_loop_has_a_row():
    def decode(w, h):
        return lax.while_loop(lambda h: h.sum() > 0, lambda h: jnp.tanh(h @ w), h)

    (row,) = jseq.explain(jseq.fuse(decode), W, H)
    assert (row.where, row.sizes) == (line_of(decode), "while, state f32[4,6]")


def trainer(w, xs, h):
    def update(w, x):
        returns = lax.scan(lambda total, r: (0.9 * total + r,) * 2, 0.0, x[:, 0, 0])[1]
        return w - jax.grad(lambda w: rnn(w, x, h).sum((1, 2)) @ returns)(w), None

    return lax.scan(lambda w, _: lax.scan(update, w, xs), w, length=3)[0]


def test_the_longest_loop_is_first_and_those_that_only_enclose_others_are_left_out():
    xs = jax.ShapeDtypeStruct((4, *WIDE[1].shape), np.float32)
    report = jseq.explain(jseq.fuse(trainer), WIDE[0], xs, WIDE[2])
    assert [row.where for row in report] == [line_of(rnn), line_of(trainer, 2)]
    assert passes(report[0]) == ("kernel", "kernel") and "jseq_" not in str(report)


def test_a_key_in_the_state_gets_no_remedy_about_its_dtype():
    def step(carry, _):
        key, now = jax.random.split(carry[1])
        h = jnp.tile(carry[0] + jax.random.normal(now, H.shape), 3)  # Machine code sorts only 16.
        return (jnp.sort(h)[:, ::3], key), None

    (row,) = jseq.explain(jseq.scan, step, (H, jax.random.PRNGKey(0)), length=9)
    assert "int32" not in str(row) and "sort" in str(row)


def awkward_step(h, x):
    h = jnp.sort(jnp.tile(h @ W, 3))  # Machine code sorts only 16.
    return lax.top_k(h + x[:, :1], 6)[0], None


def test_every_obstacle_has_its_primitive_its_line_and_a_remedy():
    (row,) = jseq.explain(jseq.scan, awkward_step, H, X)
    assert passes(row) == ("scan", "scan")
    lines = [line for line in str(row).splitlines() if line.startswith("Obstacle")]
    for line, (primitive, offset) in zip(lines, [("sort", 1), ("top_k", 2)], strict=True):
        assert primitive in line and line_of(awkward_step, offset) in line and "Remedy" in line


def test_jseqs_own_calls_are_listed():
    params, x, state = problem("lstm", 20, 4, layers=2)

    def model(params, x, state):
        y, _ = jseq.lstm(params, x, state)
        y, _ = jseq.linear_recurrence(y / 2, y)
        h = state[0][:1]
        return jseq.unroll(lambda _, x, h: (jnp.sort(h + x),) * 2, {"l0": {}}, y, h)[0]

    report = jseq.explain(gradient_of(model), params, x, state)
    rows = sorted(report, key=lambda row: row.where)
    assert [passes(row) for row in rows] == [("kernel",) * 2] * 2 + [("scan",) * 2] * 2
    assert [row.where for row in rows] == [line_of(model, n) for n in (1, 1, 2, 4)]
    assert [one.primitive for one in rows[-1].obstacles] == ["sort"]
    assert rows[0].forward.expected_gain > 1 == rows[-1].forward.expected_gain


def test_a_librarys_loop_is_placed_in_the_users_code_too():
    model = linen.RNN(linen.GRUCell(6))
    variables = jax.eval_shape(model.init, jax.random.key(0), X)

    def apply(variables, x, label):
        return model.apply(variables, x), label

    (row,) = jseq.explain(jseq.fuse(apply), variables, X, label="text")
    assert row.where.startswith(f"{line_of(apply)}, in flax/")


def test_a_path_stays_text_in_a_notebook():
    names = {"lax": lax, "jnp": jnp}
    source = "f = lambda h, x: lax.scan(lambda h, x: (jnp.sort(h + x), None), h, x)"
    exec(compile(source, '<img src="x">&.py', "exec"), names)
    page = jseq.explain(jseq.fuse(names["f"]), H, X)._repr_html_()
    assert "<img" not in page and page.count("&lt;img src=&quot;x&quot;&gt;&amp;.py:1") == 2


def test_a_function_with_no_loop():
    report = jseq.explain(jnp.tanh, X)
    assert (list(report), str(report)) == ([], "No recurrence was found.")
