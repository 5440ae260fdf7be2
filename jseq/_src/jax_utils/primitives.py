"""The one table of what jseq knows about JAX's primitives.

A primitive that is not here, or that has a parameter which its row does not name, is never
compiled or reinterpreted. So a new JAX can cost speed, but cannot change a result.
"""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jseq._src.jax_utils import jaxprs
from jseq._src.jax_utils.jaxpr_types import Equation


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()
    IDENTITY = enum.auto()  # Its results are its operands.
    LAYOUT = enum.auto()  # It only moves elements, to places that are known in advance.
    REDUCTION = enum.auto()
    CUMULATIVE = enum.auto()
    READ = enum.auto()  # at computed indices
    WRITE = enum.auto()
    PRODUCT = enum.auto()
    MATRIX = enum.auto()  # a factorisation or a solve
    RANDOM = enum.auto()
    CALL = enum.auto()
    CONTROL = enum.auto()
    OTHER = enum.auto()


class Facts(NamedTuple):
    kind: Kind
    parameters: frozenset[str]  # those that the rules have been written for, whatever their value
    # Parameters that change the arithmetic but no axis, each with a test for the values that the
    # back ends compute.
    limited: Mapping[str, Callable[[Any], bool]]
    is_linear: bool = False  # in all its float operands together
    is_free: bool = False  # XLA needs no pass over memory for it.
    # On any operands it ends soon, raises nothing and touches nothing else. It may run needlessly.
    is_harmless: bool = True
    # `vmap` computes what a loop over it would, in no more memory for each element.
    maps: bool = True


_TABLE: dict[str, Facts] = {}


def _add(
    kind: Kind,
    names: str,
    parameters: str = "",
    limited: Mapping[str, Callable[[Any], bool]] = {},
    **flags: bool,
) -> None:
    facts = Facts(kind, frozenset(parameters.split()), limited, **flags)
    _TABLE.update(dict.fromkeys(names.split(), facts))


def _is_none(value: Any) -> bool:
    return value is None


def _is_accuracy_mode(value: Any) -> bool:
    """A CPU has one function for every `AccuracyMode`. A `Tolerance` is for XLA to judge."""
    return value is None or isinstance(value, enum.Enum)


def _is_no_algorithm(precision: Any) -> bool:
    """A CPU ignores a `Precision`, but not a `DotAlgorithm`."""
    return isinstance(precision, tuple | None)


_add(
    Kind.ELEMENTWISE,
    """abs acos acosh and asin asinh atan atan2 atanh bessel_i0e bessel_i1e ceil clamp clz complex
    cosh digamma div eq eq_to erf erf_inv floor fma fmuladd ge gt imag is_finite le le_to lgamma lt
    lt_to max min ne nextafter not one_minus_square or population_count pow real rem select_n
    shift_left shift_right_arithmetic shift_right_logical sign sinh square xor""",
)
_add(
    Kind.ELEMENTWISE,
    "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh",
    limited={"accuracy": _is_accuracy_mode},
)
_add(
    Kind.ELEMENTWISE, "igamma igammac polygamma regularized_incomplete_beta zeta", is_harmless=False
)
_add(Kind.ELEMENTWISE, "add add_any neg sub", is_linear=True)
_add(Kind.ELEMENTWISE, "cospi sinpi")
_add(Kind.ELEMENTWISE, "conj", "input_dtype")
_add(Kind.ELEMENTWISE, "convert_element_type", "new_dtype sharding weak_type", is_linear=True)
_add(Kind.ELEMENTWISE, "integer_pow", "y")
_add(Kind.ELEMENTWISE, "mul", "out_dtype")
_add(Kind.ELEMENTWISE, "polynomial", "unroll")
_add(Kind.ELEMENTWISE, "pvary", "axes", is_linear=True, is_free=True)
_add(Kind.ELEMENTWISE, "reduce_precision", "exponent_bits mantissa_bits")
_add(Kind.ELEMENTWISE, "reshard", "concrete_mesh dst_sharding")
_add(Kind.ELEMENTWISE, "round", "rounding_method")
_add(Kind.ELEMENTWISE, "sharding_constraint", "context_mesh layout sharding unconstrained_dims")

_add(Kind.IDENTITY, "copy optimization_barrier stop_gradient", is_free=True)
_add(Kind.IDENTITY, "name", "name", is_free=True)

for _name, _parameters in {
    "broadcast_in_dim": "broadcast_dimensions shape sharding",
    "reshape": "dimensions new_sizes sharding",
    "slice": "limit_indices start_indices strides",
    "split": "axis sizes",
    "squeeze": "dimensions",
}.items():
    _add(Kind.LAYOUT, _name, _parameters, is_linear=True, is_free=True)
_add(Kind.LAYOUT, "concatenate", "dimension", is_linear=True)
_add(Kind.LAYOUT, "pad", "padding_config", is_linear=True)
_add(Kind.LAYOUT, "rev", "dimensions", is_linear=True)
_add(Kind.LAYOUT, "stack unstack", "axis", is_linear=True)
_add(Kind.LAYOUT, "tile", "reps", is_linear=True)
_add(Kind.LAYOUT, "transpose", "permutation", is_linear=True)

_add(Kind.REDUCTION, "argmax argmin", "axes index_dtype")
_add(Kind.REDUCTION, "reduce_and reduce_or reduce_prod reduce_xor", "axes")
_add(Kind.REDUCTION, "reduce_max reduce_min", "axes out_sharding")
_add(Kind.REDUCTION, "reduce_sum", "axes out_sharding", is_linear=True)
_add(Kind.CUMULATIVE, "cumlogsumexp cummax cummin cumprod cumsum", "axis reverse")

# Sorted and unique indices are only hints.
_INDEXED = "dimension_numbers indices_are_sorted mode out_sharding unique_indices"
_add(Kind.READ, "dynamic_slice", "slice_sizes")
_add(Kind.READ, "gather", f"{_INDEXED} fill_value slice_sizes")
_add(Kind.WRITE, "dynamic_update_slice")
# `.at[].apply(f)` is a `scatter` that has `f` here. For the others, the name says what it holds.
_add(Kind.WRITE, "scatter", f"{_INDEXED} update_consts", {"update_jaxpr": _is_none})
_add(
    Kind.WRITE,
    "scatter-add scatter-max scatter-min scatter-mul scatter-sub",
    f"{_INDEXED} update_consts update_jaxpr",
)

_add(
    Kind.PRODUCT,
    "dot_general",
    "dimension_numbers out_sharding preferred_element_type",
    {"precision": _is_no_algorithm},
)
_add(
    Kind.PRODUCT,
    "conv_general_dilated",
    """batch_group_count dimension_numbers feature_group_count lhs_dilation out_sharding padding
    precision preferred_element_type rhs_dilation window_strides""",
)

_add(Kind.MATRIX, "cholesky lu")
_add(Kind.MATRIX, "triangular_solve", "conjugate_a left_side lower transpose_a unit_diagonal")
_add(Kind.MATRIX, "qr", "full_matrices pivoting use_magma")
# LAPACK's iterations need not end on a matrix that is not finite.
_add(Kind.MATRIX, "eigh", "algorithm lower sort_eigenvalues subset_by_index", is_harmless=False)
_add(Kind.MATRIX, "svd", "algorithm compute_uv full_matrices subset_by_index", is_harmless=False)

_add(Kind.RANDOM, "random_bits", "bit_width num_streams out_sharding shape")
_add(Kind.RANDOM, "random_clone random_fold_in random_unwrap")
_add(Kind.RANDOM, "random_seed random_wrap", "impl")
_add(Kind.RANDOM, "random_split", "out_sharding shape")

_add(
    Kind.CALL,
    "jit",
    """ctx_mesh donated_invars in_layouts in_shardings inline jaxpr keep_unused name out_layouts
    out_shardings""",
    {"compiler_options_kvs": lambda options: not options},
)
_add(Kind.CALL, "closed_call core_call eval_jaxpr", "call_jaxpr jaxpr name")
_add(Kind.CALL, "checkpoint remat2", "differentiated jaxpr policy prevent_cse")
_add(Kind.CALL, "custom_jvp_call", "_prim call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros")
# The backward function is code that no trace of the call has run.
_add(
    Kind.CALL,
    "custom_vjp_call",
    "_prim bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    is_harmless=False,
    maps=False,
)
_add(Kind.CALL, "custom_vmap_call", "call in_tree out_tree rule", is_harmless=False, maps=False)

# Under `vmap`, a `cond` takes all its branches.
_add(Kind.CONTROL, "cond", "branches branches_platforms", is_harmless=False, maps=False)
_add(Kind.CONTROL, "custom_linear_solve", "const_lengths jaxprs")
_add(
    Kind.CONTROL,
    "scan",
    "_split_transpose ft_in ft_out jaxpr length linear num_carry num_consts reverse unroll",
    is_harmless=False,
)
_add(
    Kind.CONTROL,
    "while",
    "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    is_harmless=False,
    maps=False,
)

_add(Kind.OTHER, "bitcast_convert_type", "new_dtype")
_add(Kind.OTHER, "empty empty2", "dtype memory_space out_sharding shape", maps=False)
_add(Kind.OTHER, "fft", "fft_lengths fft_type")
_add(Kind.OTHER, "iota", "dimension dtype shape sharding")
_add(Kind.OTHER, "jseq_backward jseq_forward jseq_tangent", "call", is_harmless=False)
_add(Kind.OTHER, "jseq_linear_recurrence", "order structure", is_harmless=False)
_add(Kind.OTHER, "lu_pivots_to_permutation", "permutation_size")
_add(Kind.OTHER, "platform_index", "platforms")
_add(Kind.OTHER, "random_gamma", "log_space out_sharding", is_harmless=False)
_add(
    Kind.OTHER,
    "reduce_window_max reduce_window_min reduce_window_sum",
    "base_dilation padding window_dilation window_dimensions window_strides",
)
_add(Kind.OTHER, "sort", "dimension is_stable num_keys")
_add(Kind.OTHER, "threefry2x32")
_add(Kind.OTHER, "top_k", "axis is_stable k")
_add(Kind.OTHER, "tridiagonal_solve", limited={"perturb_singular": lambda perturbs: not perturbs})

_UNKNOWN = Facts(Kind.OTHER, frozenset(), {}, is_harmless=False, maps=False)


def names_of(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, facts in _TABLE.items() if facts.kind in kinds)


def facts_of(equation: Equation) -> Facts:
    """Nothing is assumed of an equation that is not `is_listed`."""
    return _TABLE[jaxprs.name_of(equation)] if is_listed(equation) else _UNKNOWN


def is_listed(equation: Equation) -> bool:
    """Whether the table has its primitive, and every parameter that is not None."""
    facts = _TABLE.get(jaxprs.name_of(equation))
    return facts is not None and all(
        value is None or name in facts.parameters or name in facts.limited
        for name, value in equation.params.items()
    )


def unread_parameter(equation: Equation) -> str | None:
    """A parameter of a known primitive that a back end would ignore."""
    return unread_in(jaxprs.name_of(equation), equation.params)


def unread_in(primitive: str, parameters: Mapping[str, Any]) -> str | None:
    if facts := _TABLE.get(primitive):
        for name, value in parameters.items():
            if name not in facts.parameters and not facts.limited.get(name, _is_none)(value):
                return name
    return None
