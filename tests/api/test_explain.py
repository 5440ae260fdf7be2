"""`explain` says what runs each recurrence, and what stands in the way."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from harness import compilations, problem
from jax import lax
from loops.small_loops import FUZZED, H, W, X, gradient_of, rnn, ways_in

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
    assert str(report).splitlines()[1].split()[-3 + 2 * differentiated].startswith("kernel")


@FUZZED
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
    assert "outside jseq.fuse. Put that round the model, inside jax.grad" in str(row)
    assert "outside jseq.fuse, which would speed it up" in str(jseq.explain(rnn, *WIDE))


def test_fuse_outside_grad_is_pointed_out():
    assert "Put jseq.fuse inside jax.grad" in str(jseq.explain(jseq.fuse(gradient_of(rnn)), *WIDE))


def awkward_step(h, x):
    h = jnp.sort(h @ W)
    return lax.top_k(h + x, 6)[0], None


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
    assert [passes(row) for row in report] == [("kernel",) * 2] * 2 + [("scan",) * 2] * 2
    assert [row.where for row in report] == [line_of(model, n) for n in (1, 1, 2, 4)]
    assert [one.primitive for one in report[-1].obstacles] == ["sort"]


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
