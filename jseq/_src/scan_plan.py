"""How the scan of a built-in cell is arranged on each platform. No choice changes the maths."""

from typing import NamedTuple

from jseq._src.tracing import is_symbolic

# Accelerators pay for every trip round a loop, and XLA does not capture loops in CUDA graphs.
ACCELERATOR_UNROLL = 4


class Sizes(NamedTuple):
    steps: int
    rows: int
    inputs: int
    hidden: int


class Plan(NamedTuple):
    # Multiply all of x by the input weights before the loop.
    hoist_input: bool = True
    # Compute each weight's gradient as one product after the backward loop.
    hoist_gradient: bool = True
    # Save only the products for the backward pass, and compute the activations again there.
    recompute: bool = False
    unroll: int = 1


def accelerator_plan(sizes: Sizes) -> Plan:
    """Leaves in the loop only what depends on the step before."""
    return Plan(unroll=1 if is_symbolic([sizes.steps]) else ACCELERATOR_UNROLL)


def cpu_plan(sizes: Sizes) -> Plan:
    if is_symbolic(sizes):
        return Plan()
    return Plan(hoist_input=sizes.rows < 16)
