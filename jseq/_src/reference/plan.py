"""How the scan of a built-in cell is arranged on each platform."""

from typing import Literal, NamedTuple

from jseq._src.core import requests
from jseq._src.jax_utils.sharded_types import is_symbolic

# Accelerators pay for every trip round a loop, and XLA does not capture loops in CUDA graphs.
# Compile time grows with this. It has not been measured on an accelerator.
ACCELERATOR_UNROLL = 4

# On the CPU, up to this many weights for each gate, starting a product costs as much as making it.
_SMALL_CELL = 32 * 1024
# With fewer rows, a product inside the loop spends its time waiting for the weights.
_FEW_ROWS = 8
# With this many, a step's share of a gradient is a large product already, and is still in cache,
# whereas all the steps' sums would need fresh pages on every call.
_MANY_ROWS = 48
# JAX's own derivative stacks more than the tape does, so there it takes this many units for each
# row to repay one large product, beyond the first few rows.
_UNITS_FOR_A_ROW = 12


class Sizes(NamedTuple):
    steps: int
    rows: int
    inputs: int
    hidden: int
    taped: bool | None = None  # None where JAX may yet differentiate the loop itself


class ScanPlan(NamedTuple):
    # The input's product is made for all steps before the loop, or in it, or as one product with
    # the recurrent one, where the cell only adds the two.
    input_product: Literal["before", "inside", "joined"] = "before"
    # Whether each weight's gradient is one product after the backward loop. Under
    # differentiation this also puts the input's product before the loop.
    hoist_gradient: bool = True
    unroll: int = 1
    # Whether products take half-precision operands when x and the parameters are such.
    half_operands: bool = False
    # Whether a step's row of the tape is copied out first. Read in place, it takes XLA's CPU loops
    # twice as long.
    read_ahead: bool = False


def accelerator_plan(sizes: Sizes) -> ScanPlan:
    """Leaves in the loop only what depends on the step before."""
    return ScanPlan(
        unroll=1 if is_symbolic([sizes.steps]) else ACCELERATOR_UNROLL, half_operands=True
    )


def cpu_plan(sizes: Sizes) -> ScanPlan:
    if requests.current() is requests.Way.MACHINE_CODE:  # Its sums stay in registers.
        return ScanPlan("inside", hoist_gradient=False)
    if is_symbolic(sizes):
        return ScanPlan(read_ahead=True)
    if sizes.steps == 0:
        return ScanPlan()
    if sizes.steps == 1:  # Joining the weights would copy them for a single use.
        return ScanPlan("inside", hoist_gradient=False)
    _, rows, inputs, hidden, taped = sizes
    hoist_gradient = rows < _MANY_ROWS
    if taped is None:
        hoist_gradient &= rows <= max(2 * _FEW_ROWS, hidden // _UNITS_FOR_A_ROW)
    plan = ScanPlan("inside", hoist_gradient, read_ahead=True)
    if (inputs + hidden) * hidden <= _SMALL_CELL:
        # Joined weights are slow to differentiate.
        is_only_run = taped is False or (taped is None and hoist_gradient)
        return plan._replace(input_product="joined") if is_only_run else plan
    # The product of a narrow input would be mostly stores.
    is_early = rows < _FEW_ROWS and 4 * inputs > hidden
    return plan._replace(input_product="before") if is_early else plan
