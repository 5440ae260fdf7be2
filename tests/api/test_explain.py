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
        return (jnp.sort(carry[0] + jax.random.normal(now, (4, 40))), key), None

    (row,) = jseq.explain(jseq.scan, step, (jnp.ones((4, 40)), jax.random.PRNGKey(0)), length=9)
    assert "int32" not in str(row) and "sort" in str(row)


def awkward_step(h, x):
    h = jnp.sort(jnp.tile(h @ W, 4))
    return lax.top_k(h, 6)[0] + x, None


def test_every_obstacle_has_its_primitive_its_line_and_a_remedy():
    (row,) = jseq.explain(jseq.scan, awkward_step, H, X)
    assert passes(row) == ("scan", "scan")
    lines = [line for line in str(row).splitlines() if line.startswith("Obstacle")]
    for line, (primitive, offset) in zip(lines, [("sort", 1), ("top_k", 2)], strict=True):
        assert primitive in line and line_of(awkward_step, offset) in line and "Remedy" in line


def drawn_with(key, h):
    return h + jax.random.normal(key, h.shape)


def halved(h):
    return lax.while_loop(lambda h: abs(h).max() > 1, lambda h: h / 2, h)


# Words of each remedy, a part of a step that is given it, and the part once it has been followed.
REMEDIES = {
    "use float32": (lambda h, _: jnp.sin(h.astype("f8")).astype("f4"), lambda h, _: jnp.sin(h)),
    "use int32": (
        lambda h, _: ((9 * h).astype("i8") + 1).astype("f4"),
        lambda h, _: ((9 * h).astype("i4") + 1).astype("f4"),
    ),
    "imaginary parts apart": (lambda h, _: (lax.complex(h, -h) * h).real, lambda h, _: h * h),
    "product by its matrix": (
        lambda h, _: jnp.fft.fft(h).real,
        lambda h, _: h @ np.fft.fft(np.eye(h.shape[1])).real.astype("f4"),
    ),
    "default keys": (
        lambda h, _: drawn_with(jax.random.key(h[0].argmax(), impl="rbg"), h),
        lambda h, _: drawn_with(jax.random.key(h[0].argmax()), h),
    ),
    "without reading the state": (
        lambda h, key: drawn_with(jax.random.fold_in(key, h[0].argmax()), h),
        lambda h, key: drawn_with(jax.random.fold_in(key, 1), h),
    ),
    "fixed count": (
        lambda h, _: halved(h),
        lambda h, _: lax.fori_loop(0, 4, lambda _, h: jnp.where(abs(h) > 1, h / 2, h), h),
    ),
    "use max": (lambda h, _: h - jnp.sort(h)[:, -1:], lambda h, _: h - h.max(1, keepdims=True)),
    "sum of slices": (
        lambda h, _: jax.vmap(lambda row: jnp.convolve(row, jnp.ones(2, "f4"))[:-1])(h),
        lambda h, _: h + jnp.pad(h[:, :-1], [(0, 0), (1, 0)]),
    ),
}


def row_with(part, width=256):
    def f(w, h, keys):
        return lax.scan(lambda h, key: (part(jnp.tanh(h @ w), key), None), h, keys)[0]

    w, h = (jax.ShapeDtypeStruct((rows, width), np.float32) for rows in (width, 8))
    keys = jax.random.split(jax.random.key(0), 100)
    return next(row for row in jseq.explain(jseq.fuse(f), w, h, keys) if "T=100" in row.sizes)


@pytest.mark.parametrize("remedy", REMEDIES)
def test_a_remedy_works(remedy):
    with jax.enable_x64(remedy in ("use float32", "use int32")):
        before, after = (row_with(f, 8 if "default" in remedy else 512) for f in REMEDIES[remedy])
    given = [line for line in before.remarks() if "Remedy" in line]
    assert "scan" in passes(before) and given and all(remedy in line for line in given)
    assert "scan" not in passes(after)


@pytest.mark.parametrize(
    "primitive, part",
    [
        ("gamma", lambda h, key: jax.random.gamma(key, 1 + h * h)),
        ("asinh", lambda h, _: jnp.arcsinh(h * 1j).real),
    ],
)
def test_an_obstacle_that_nothing_removes_is_named_without_a_remedy(primitive, part):
    text = str(row_with(part))
    assert "Obstacle" in text and "Remedy" not in text and "it has no" not in text
    assert primitive in text or jax.__version_info__ < (0, 11)  # whose draw is a while loop


def test_a_loop_that_runs_again_and_again_is_printed_once():
    def f(w, x, h):
        return [rnn(w, x, h + n) for n in range(3)], lax.scan(lambda h, _: (h @ w, None), h, x)

    report = jseq.explain(jseq.fuse(f), *WIDE)
    _, first, second = (line for line in str(report).splitlines() if not line.startswith(" "))
    assert len(report) == 4 and ", 3 times" in first and "times" not in second
    assert report._repr_html_().count(line_of(rnn)) == 1


def test_the_while_loops_of_a_custom_gradient_each_have_a_row():
    def backward(_, d):
        return (halved(halved(d)[0])[None],)

    f = jax.custom_vjp(halved)
    f.defvjp(lambda h: (halved(h), None), backward)
    report = jseq.explain(jseq.fuse(jax.value_and_grad(lambda h: f(h).sum())), H[:1])
    assert all(row.is_differentiated for row in report)
    runs = sorted(tuple(cell != "-" for cell in row.cells()[2:]) for row in report)
    assert runs == [(False, True), (False, True), (True, False)]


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


@pytest.mark.filterwarnings("ignore:A back end of jseq failed")
@pytest.mark.parametrize("f", [rnn, jseq.fuse(rnn), gradient_of(jseq.fuse(rnn))])
def test_a_failure_that_fuse_passes_over_is_a_reason(f, monkeypatch):
    monkeypatch.setattr("jseq._src.loops.as_machine_code.MachineLoop", lambda *_: 1 / 0)
    shapes = (3, 3), (101, 37, 3), (37, 3)
    monkeypatch.setattr("jseq._src.loops.on_kernel.OnKernel.__init__", lambda *_: 1 / 0)
    (row,) = jseq.explain(f, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    assert passes(row) == ("scan", "scan")
    assert f is rnn or "failed on it: ZeroDivisionError" in str(row)
