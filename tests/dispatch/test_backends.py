"""What holds between the back ends: one tape, one choice at lowering, and no work done twice."""

import ast
import graphlib
import pickle
from itertools import permutations
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    cotangents_for,
    gradient_of,
    kernels_in,
    problem,
    random_flags,
    run_python,
    sequence_function,
    with_gradients,
)
from implementations import HAS_GPU, KERNELS, ON_GPU
from jax.experimental.serialize_executable import serialize

import jseq
from jseq._src.backends import interface
from jseq._src.backends.xla import taped_scan
from jseq._src.dispatch import choose

both_kinds = pytest.mark.parametrize("kind", FUSED_KINDS)


class Pair(interface.Backend):
    """One back end's forward pass, and another's backward pass."""

    platform = None

    def __init__(self, first, second):
        self.first, self.second = first, second

    def refuses(self, job):
        return None

    def forward(self, job, layer):
        return self.first.forward(job, layer)

    def backward(self, job, *arrays):
        return self.second.backward(job, *arrays)


HERE = {"scan": taped_scan.SCAN}
HERE |= {"gpu": choose.CUDA} if HAS_GPU else {"gpu": ON_GPU, "cpu": choose.CPU}


@both_kinds
@pytest.mark.parametrize(
    "first, second",
    [pytest.param(*two, marks=[pytest.mark.gpu] * ("gpu" in two)) for two in permutations(HERE, 2)],
)
@pytest.mark.quick(4)
def test_any_back_end_reads_any_others_tape(kind, first, second):
    _, x, _ = args = problem(kind, bidirectional=True)
    flags = random_flags(x)
    x[~flags["mask"]] = np.nan
    cotangents = cotangents_for(oracle.run(kind, *args, **flags))
    run = with_gradients(sequence_function(kind, Pair(HERE[first], HERE[second])))
    _, gradients = run(args, cotangents, **flags)
    assert_close(gradients, oracle.gradients(kind, *args, cotangents, **flags))


@both_kinds
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_an_exported_derivative_runs_the_forward_pass_once(kind, platform, transform):
    args, function = problem(kind, 40), sequence_function(kind)
    derivative = (
        gradient_of(function) if transform == "grad" else lambda *a: jax.jvp(function, a, a)
    )
    exported = jax.export.export(jax.jit(derivative), platforms=[platform])(*args)
    assert exported.mlir_module().count("stablehlo.while") == 2


@both_kinds
def test_the_default_traces_no_scan(kind):
    args = problem(kind, layers=2, bidirectional=True)
    text = str(jax.make_jaxpr(gradient_of(sequence_function(kind)))(*args))
    assert "jseq_backward" in text
    assert "scan[" not in text and "cond[" not in text


@both_kinds
def test_vjp_keeps_the_inputs_and_the_tape_and_no_more(kind):
    args = problem(kind, 50, 4, 8, 16)
    tape = 4 * 50 * 4 * 16 * {"lstm": 6, "gru": 5}[kind]
    for implementation in (None, "native"):
        function = sequence_function(kind, implementation)
        saved = jax.eval_shape(lambda *args, f=function: jax.vjp(f, *args)[1], *args)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(saved))
        assert tape <= size <= tape + sum(leaf.nbytes for leaf in jax.tree.leaves(args))


@pytest.mark.cpu
@both_kinds
def test_the_cpu_kernels_gradient_keeps_only_the_gates(kind):
    params, x, _ = problem(kind, 200, 4, 8, 16)
    run = sequence_function(kind, "native")
    program = jax.jit(jax.grad(lambda p: (run(p, x)[0] ** 2).sum())).lower(params).compile()
    assert "jseq_replay" not in program.as_text()
    planes = program.memory_analysis().temp_size_in_bytes / (4 * 200 * 4 * 16)
    assert 4 < planes < 6.1  # with y and its cotangent


@pytest.mark.cpu
@pytest.mark.parametrize("differentiated", [False, True])
def test_vmap_over_one_leaf_copies_no_shared_weights(differentiated):
    params, x, _ = problem("lstm", 20, 1, 128, 128)
    biases = np.ones((64, 512), "f4")

    def scratch(implementation):
        def loss(cell, biases):
            run = sequence_function("lstm", implementation)
            return jax.vmap(lambda bias: run({"l0": cell | {"bias": bias}}, x)[0])(biases).sum()

        program = jax.jit(jax.grad(loss) if differentiated else loss).lower(params["l0"], biases)
        return program.compile().memory_analysis().temp_size_in_bytes

    assert scratch(None) < 1.5 * scratch("xla")


LOAD_A_PROGRAM = """
import pickle, sys
import jseq
from jax.experimental.serialize_executable import deserialize_and_load

with open(sys.argv[1], "rb") as file:
    saved, args = pickle.load(file)
with open(sys.argv[1], "wb") as file:
    pickle.dump(deserialize_and_load(*saved)(*args), file)
"""
RUN_FROM_THE_CACHE = """
import jax, jseq, harness
jax.config.update("jax_log_compiles", True)
run = jax.jit(harness.sequence_function("lstm", "native", precision="highest"))
print("total", run(*harness.problem("lstm"))[0].__array__().sum())
"""


def platform_of(request):
    return {"JAX_PLATFORMS": "" if request.node.get_closest_marker("gpu") else "cpu"}


real_kernels = pytest.mark.parametrize("implementation", KERNELS if HAS_GPU else KERNELS[:1])


@real_kernels
@pytest.mark.usefixtures("no_persistent_cache")
def test_a_serialised_executable_runs_after_a_plain_import(implementation, tmp_path, request):
    args, path = problem("gru"), tmp_path / "program"
    lowered = jax.jit(gradient_of(sequence_function("gru", implementation))).lower(*args)
    assert kernels_in(lowered.as_text())
    path.write_bytes(pickle.dumps((serialize(lowered.compile()), args)))
    run_python("-c", LOAD_A_PROGRAM, path, **platform_of(request))
    y, h = oracle.run("gru", *args)
    assert_close(pickle.loads(path.read_bytes()), oracle.gradients("gru", *args, (2 * y, 0 * h)))


@real_kernels
def test_a_program_runs_from_the_persistent_cache(implementation, tmp_path, request):
    settings = platform_of(request) | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (run_python("-c", RUN_FROM_THE_CACHE, **settings) for _ in range(2))
    assert "cache hit for 'jit_run'" in second and "cache hit for 'jit_run'" not in first
    total = float(second.partition("total")[2].split()[0])
    assert total == pytest.approx(oracle.run("lstm", *problem("lstm"))[0].sum(), abs=1e-4)


def test_imports_point_one_way():
    root = Path(jseq.__file__).parents[1]
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts): path
        for path in (root / "jseq/_src").rglob("*.py")
    }
    imports = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                named = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                imports[name] |= named & files.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files)

    # A folder may import only from those after it.
    order = ["api", "linear", "loops", "dispatch", "backends", "rowir"]
    order += ["reference", "core", "jax_utils"]

    def rank(name):
        folder = name.split(".")[2]
        return order.index(folder) if folder in order else -1

    for name, others in imports.items():
        assert all(rank(other) >= rank(name) for other in others), name
        for here, never in [(".cpu.", ".cuda."), (".cuda.", ".cpu.")]:
            assert not (here in name and any(never in other for other in others)), name
