"""The scan as CUDA and TPU get it: the lowered program's structure, and its arithmetic run here."""

import re
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from dispatch import test_transforms
from harness import (
    KINDS,
    assert_close,
    assert_conforms,
    cotangents_for,
    gradient_of,
    kernels_in,
    problem,
    random_flags,
    random_like,
    sequence_function,
    with_gradients,
)
from implementations import DEFINITION, SCAN
from jax.extend.mlir import ir

import jseq
from jseq._src.backends.xla import taped_scan
from jseq._src.reference import plan as scan_plan

T, B, INPUTS, H = 64, 5, 7, 11


def lower_for(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))


def products(lowered):
    """The matrix products that run: inside loops, counted by result shape, and outside them."""
    module = lowered.compiler_ir()
    functions = {
        op.attributes["sym_name"].value: op for op in module.body if "sym_name" in op.attributes
    }
    counts = Counter()

    def trip_count(loop):
        comparison = list(loop.regions[0].blocks[0])[-2]
        limit = comparison.operands[1].owner.attributes["value"]
        return ir.DenseIntElementsAttr(limit)[0]

    def visit(op, times, looping):
        name = op.operation.name
        if name == "stablehlo.dot_general":
            counts[looping, tuple(op.results[0].type.shape)] += times
        elif name == "func.call":
            visit(functions[op.attributes["callee"].value], times, looping)
        elif name == "stablehlo.while":
            times, looping = times * trip_count(op), True
        for region in op.regions:
            for block in region:
                for inner in block:
                    visit(inner, times, looping)

    visit(functions["main"], 1, False)
    inside = {shape: n for (looping, shape), n in counts.items() if looping}
    return inside, sum(n for (looping, _), n in counts.items() if not looping)


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.quick(5)
def test_only_the_recurrent_product_is_in_the_loop(kind, platform):
    args = problem(kind, T, B, INPUTS, H)
    function = sequence_function(kind, **random_flags(args[1]))
    gates = B, oracle.GATES[kind] * H

    inference = lower_for(platform, function, *args)
    assert products(inference) == ({gates: T}, 1)

    training = lower_for(platform, gradient_of(function), *args)
    inside, outside = products(training)
    assert Counter(inside) == Counter({gates: T}) + Counter({(B, H): T})
    assert 4 <= outside <= 5  # The input product, its two gradients, and the recurrent weights'.
    assert not kernels_in(inference.as_text() + training.as_text())


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize(
    "kind, structure, options",
    [("lstm", {"projection": 3}, {}), ("gru", {}, {}), ("gru", {}, {"reset_after": False})],
)
def test_precision_reaches_every_product(kind, structure, options, platform):
    function = sequence_function(kind, "xla", precision="high", **options)
    text = lower_for(platform, gradient_of(function), *problem(kind, **structure)).as_text()
    lines = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert lines
    assert all("precision = [HIGH, HIGH]" in line for line in lines)


@pytest.mark.parametrize("platform, narrow", [("cpu", False), ("cuda", True), ("tpu", True)])
@pytest.mark.parametrize(
    "kind, dtype, options",
    [
        ("lstm", "bf16", {"implementation": taped_scan.SCAN}),
        ("gru", "f16", {"implementation": "xla"}),
        ("gru", "bf16", {"reset_after": False}),
        ("lstm", "bf16", None),
        ("rnn", "bf16", {"activation": lambda a: a * np.ones(H, "f4")}),
    ],
)
@pytest.mark.quick(6)
def test_half_precision_operands_on_accelerators(kind, dtype, options, platform, narrow):
    scan = {"implementation": "xla" if platform == "cpu" else None}
    function = partial(jseq.unroll, jseq.lstm_step, **scan)
    if options:
        function = sequence_function(kind, **scan | options)
    half = {"bf16": jnp.bfloat16, "f16": jnp.float16}[dtype]
    params, x, state = problem(kind, 9, B, INPUTS, H)
    args = *jax.tree.map(lambda a: a.astype(half), (params, x)), state
    pattern = r"dot_general.*: \(tensor<.*x(\w+)>, tensor<.*x(\w+)>\) -> tensor<.*x(\w+)>"
    operand = dtype if narrow else "f32"
    forward = re.findall(pattern, lower_for(platform, function, *args).as_text())
    assert set(forward) == {(operand, operand, "f32")}
    training = re.findall(pattern, lower_for(platform, gradient_of(function), *args).as_text())
    assert {types[:2] for types in training} == {(operand, operand)}


@pytest.mark.parametrize("platform", ["rocm", "tpu"])
def test_the_named_kernel_refuses_other_accelerators(platform):
    with pytest.raises(NotImplementedError, match=f"no kernel .* on {platform}"):
        lower_for(platform, sequence_function("lstm", "native"), *problem("lstm"))


@pytest.fixture(scope="class")
def _accelerator_plan_on_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan_plan, "cpu_plan", scan_plan.accelerator_plan)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("_accelerator_plan_on_cpu")
class TestArithmetic:
    def test_the_cpu_now_runs_the_accelerators_products(self):
        args, function = problem("lstm", T, 64), gradient_of(sequence_function("lstm", "xla"))
        on_cpu, on_cuda = (products(lower_for(name, function, *args)) for name in ("cpu", "cuda"))
        assert on_cpu == on_cuda

    # Two trips round the unrolled loop and a remainder, or less than one trip.
    @pytest.mark.parametrize(
        "kind, steps, reverse",
        [
            ("lstm", 2 * scan_plan.ACCELERATOR_UNROLL + 1, True),
            pytest.param(
                "gru", 2 * scan_plan.ACCELERATOR_UNROLL + 1, False, marks=pytest.mark.full
            ),
            ("gru", 1, True),
        ],
    )
    @pytest.mark.parametrize("implementation", [DEFINITION, SCAN])
    @pytest.mark.quick(2)
    def test_values_and_gradients_with_nan_padding(self, kind, steps, reverse, implementation):
        _, x, _ = args = problem(kind, steps, 6)
        flags = random_flags(x)
        x[~flags["mask"]] = np.nan
        assert_conforms(kind, implementation, args, reverse=reverse, **flags)

    @pytest.mark.parametrize("implementation", [DEFINITION, SCAN])
    @pytest.mark.parametrize("kind, dtype", [("lstm", jnp.bfloat16), ("gru", jnp.float16)])
    @pytest.mark.quick(2)
    def test_half_precision(self, kind, dtype, implementation):
        """So many steps that a sum of gradients in half precision would stall."""
        params, x, state = problem(kind, 600, 1)
        args = *jax.tree.map(lambda a: a.astype(dtype), (params, np.ones_like(x))), state
        expected = oracle.run(kind, *args)
        cotangents = np.ones(expected[0].shape, dtype), state
        actual = with_gradients(sequence_function(kind, implementation))(args, cotangents)
        wanted = expected, oracle.gradients(kind, *args, cotangents)
        assert_close(actual, wanted, 3 * float(jnp.finfo(dtype).eps))

    @pytest.mark.parametrize(
        "kind, structure, options",
        [
            ("lstm", {"projection": 3, "peepholes": True}, {}),
            ("gru", {}, {"reset_after": False}),
            ("rnn", {"bias": False}, {"reverse": True}),
        ],
    )
    @pytest.mark.quick(1)
    def test_the_other_cells(self, kind, structure, options):
        args = problem(kind, 3, **structure)
        options = options | random_flags(args[1])

        def expected(*args):
            return oracle.run(kind, *args, **options)

        cotangents = cotangents_for(expected(*args))
        outputs, gradients = with_gradients(sequence_function(kind, **options))(args, cotangents)
        assert_close(outputs, expected(*args))
        tangents = random_like(np.random.default_rng(1), args)
        slope = oracle.dot(oracle.derivative(expected, args, tangents), cotangents)
        assert oracle.dot(oracle.widen(gradients), tangents) == pytest.approx(slope, abs=2e-4)

    @pytest.mark.full
    @pytest.mark.parametrize(
        "name", ["hessian_vector_product", "gradient_penalty", "per_example_gradients"]
    )
    def test_transforms(self, name):
        test_transforms.check(name, "lstm", "xla")
