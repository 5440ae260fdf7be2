"""The one table of a row graph's operations. csrc/vm/operations.h has the kernel's row of each.

A value is float32 or int32. A boolean is the float 0 or 1, and narrower types are held widened.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

FLOAT, INT = np.dtype(np.float32), np.dtype(np.int32)


class Form(enum.Enum):
    SOURCE = enum.auto()  # It has no operands, and its `detail` says where it comes from.
    EACH = enum.auto()  # element by element
    ALONG = enum.auto()  # from a vector to one number
    STRIDED = enum.auto()  # a nest of loops: see strides.py
    INDEXED = enum.auto()  # by a vector of positions, which is the second operand
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    # A letter for each operand and then the result: f for float, i for integer, * for either.
    types: str
    function: Callable[..., Any] | None = None  # the same in JAX
    primitive: str | None = None  # JAX's, if that is just this for operands of these types
    form: Form = Form.EACH
    # Which of the operands must be zero for the result to be.
    zero_if: Literal["all", "any", "first", "cases"] | None = None
    identity: int | None = None  # It commutes, and this operand leaves the other as it is.
    cost: float = 1  # for each element, where an addition costs 1
    is_pair: bool = False  # It does the work of the two operations in its name.
    instruction: str | None = None  # the kernel's, if it does not have this name


def _as_in_jax(name: str, types: str = "f>f", **more: Any) -> Definition:
    return Definition(types, getattr(lax, name), name, **more)


def _along(function: Callable[..., Any], types: str = "f>f", **more: Any) -> Definition:
    return Definition(
        types, functools.partial(function, axis=-1, keepdims=True), None, Form.ALONG, **more
    )


def _strided(types: str, function: Callable[..., Any], **more: Any) -> Definition:
    return Definition(types, function, None, Form.STRIDED, **more)


def _put(add: bool, base: Any, positions: Any, updates: Any) -> Any:
    def one_row(base: Any, positions: Any, updates: Any) -> Any:
        at, options = base.at[positions], {"mode": "drop", "wrap_negative_indices": False}
        return at.add(updates, **options) if add else at.set(updates, **options)

    return jnp.vectorize(one_row, signature="(n),(k),(k)->(n)")(base, positions, updates)


_pair = functools.partial(Definition, is_pair=True)
_SERIES, _LIBM = 6, 60  # the costs of a function that is vectorised, and of one that is not


class Op(enum.Enum):
    input = Definition(">*", form=Form.SOURCE, zero_if="all")  # an argument of the step
    number = Definition(">*", form=Form.SOURCE, zero_if="all")
    vector = Definition(">*", form=Form.SOURCE)  # the same for all rows and steps
    table = Definition(">*", form=Form.SOURCE)  # a vector for each row, the same at all steps

    join = Definition(
        "*>*", lambda *parts: jnp.concatenate(parts, -1), form=Form.OTHER, zero_if="all"
    )
    product = Definition(
        "f>f", form=Form.OTHER, zero_if="all", cost=0
    )  # by a matrix that rows share

    abs = _as_in_jax("abs")
    sqrt = _as_in_jax("sqrt", cost=3)
    exp = _as_in_jax("exp", cost=_SERIES)
    exp2 = _as_in_jax("exp2", cost=_SERIES)
    expm1 = _as_in_jax("expm1", cost=_SERIES)
    log = _as_in_jax("log", cost=_SERIES)
    log2 = Definition("f>f", jnp.log2, "log2", cost=_SERIES)
    log1p = _as_in_jax("log1p", cost=2 * _SERIES)
    tanh = _as_in_jax("tanh", cost=_SERIES)
    logistic = _as_in_jax("logistic", cost=_SERIES)
    erf = _as_in_jax("erf", cost=3 * _SERIES)
    erfc = _as_in_jax("erfc", cost=2 * _SERIES)
    atan = _as_in_jax("atan", cost=_SERIES)
    sin = _as_in_jax("sin", cost=2 * _SERIES)
    cos = _as_in_jax("cos", cost=2 * _SERIES)
    tan = _as_in_jax("tan", cost=_LIBM)
    asin = _as_in_jax("asin", cost=_LIBM)
    acos = _as_in_jax("acos", cost=_LIBM)
    sinh = _as_in_jax("sinh", cost=_LIBM)
    cosh = _as_in_jax("cosh", cost=_LIBM)
    asinh = _as_in_jax("asinh", cost=_LIBM)
    acosh = _as_in_jax("acosh", cost=_LIBM)
    atanh = _as_in_jax("atanh", cost=_LIBM)
    cbrt = _as_in_jax("cbrt", cost=_LIBM)
    round = Definition("f>f", jnp.round)
    round_away = Definition("f>f", lax.round, cost=_LIBM)
    bfloat16 = Definition("f>f", lambda a: lax.reduce_precision(a, 8, 7), zero_if="all", cost=2)
    # The same after an operation in bfloat16, where JAX allows more precision: see roundings.py.
    held_as_bfloat16 = Definition(
        "f>f",
        lambda a: lax.reduce_precision(a, 8, 7),
        zero_if="all",
        cost=0,
        instruction="bfloat16",
    )
    float16 = Definition("f>f", lambda a: a.astype(np.float16), zero_if="all", cost=3)
    add = _as_in_jax("add", "ff>f", zero_if="all", identity=0)
    sub = _as_in_jax("sub", "ff>f", zero_if="all")
    mul = _as_in_jax("mul", "ff>f", zero_if="any", identity=1)
    div = _as_in_jax("div", "ff>f", zero_if="first", cost=2)
    rem = _as_in_jax("rem", "ff>f", cost=_LIBM)
    pow = _as_in_jax("pow", "ff>f", cost=_LIBM)
    atan2 = _as_in_jax("atan2", "ff>f", cost=_LIBM)
    max = _as_in_jax("max", "ff>f")
    min = _as_in_jax("min", "ff>f")
    lt = _as_in_jax("lt", "ff>f")
    le = _as_in_jax("le", "ff>f")
    eq = _as_in_jax("eq", "ff>f")
    ne = _as_in_jax("ne", "ff>f")
    select = Definition("f**>*", lambda which, a, b: jnp.where(which != 0, b, a), zero_if="cases")

    to_int = Definition("f>i", lambda a: a.astype(INT), cost=2)
    to_float = Definition("i>f", lambda a: a.astype(FLOAT))
    as_int = Definition("f>i", lambda a: a.view(INT), instruction="copy")
    as_float = Definition("i>f", lambda a: a.view(FLOAT), instruction="copy")
    int_add = _as_in_jax("add", "ii>i", identity=0)
    int_sub = _as_in_jax("sub", "ii>i")
    int_mul = _as_in_jax("mul", "ii>i", identity=1)
    int_div = _as_in_jax("div", "ii>i", cost=_LIBM / 2)
    int_rem = _as_in_jax("rem", "ii>i", cost=_LIBM / 2)
    int_max = _as_in_jax("max", "ii>i")
    int_min = _as_in_jax("min", "ii>i")
    int_lt = _as_in_jax("lt", "ii>f")
    int_le = _as_in_jax("le", "ii>f")
    int_eq = _as_in_jax("eq", "ii>f")
    int_ne = _as_in_jax("ne", "ii>f")
    int_and = Definition("ii>i", lax.bitwise_and, "and")
    int_or = Definition("ii>i", lax.bitwise_or, "or")
    int_xor = Definition("ii>i", lax.bitwise_xor, "xor")
    shift_left = _as_in_jax("shift_left", "ii>i")
    shift_right = _as_in_jax("shift_right_arithmetic", "ii>i")

    splat = _along(jnp.max, "*>*", zero_if="all")  # One element becomes a uniform value.
    sum = _along(jnp.sum, zero_if="all")
    greatest = _along(jnp.max)
    least = _along(jnp.min)

    # Each function takes arrays whose last axis is the innermost loop, the one that is reduced.
    spread = _strided("*>*", lambda a: a[..., 0], zero_if="all")
    contract = _strided("ff>f", lambda a, b: (a * b).sum(-1), zero_if="any")
    fold_max = _strided("f>f", lambda a: a.max(-1), cost=3)
    fold_argmax = _strided("f>i", lambda a: a.argmax(-1), cost=3)

    take = Definition(
        "*i>*", functools.partial(jnp.take_along_axis, axis=-1), None, Form.INDEXED, "first", cost=8
    )
    # The first operand, with the third put at the positions. One that is out of range is dropped.
    put = Definition("*i*>*", functools.partial(_put, False), None, Form.INDEXED, cost=4)
    put_add = Definition("fif>f", functools.partial(_put, True), None, Form.INDEXED, cost=4)

    # The rest are made by the compiler for the CPU, and are in no graph that is read from a jaxpr.
    place = Definition(">*", form=Form.SOURCE)
    fixed = Definition(">*", form=Form.SOURCE)
    copy = Definition("*>*")
    outer = Definition("ff>f", form=Form.OTHER)
    total = Definition("f>f")
    put_total = Definition("fi>f", form=Form.INDEXED)
    # `a_b` is b(a(first, second), third), and `from` subtracts in reverse.
    mul_total = _pair("ff>f")
    add_add = _pair("fff>f")
    add_sub = _pair("fff>f")
    add_from = _pair("fff>f")
    add_mul = _pair("fff>f")
    sub_add = _pair("fff>f")
    sub_sub = _pair("fff>f")
    sub_from = _pair("fff>f")
    sub_mul = _pair("fff>f")
    mul_add = _pair("fff>f")
    mul_sub = _pair("fff>f")
    mul_from = _pair("fff>f")
    mul_mul = _pair("fff>f")
    add_tanh = _pair("ff>f")
    add_logistic = _pair("ff>f")
    tanh_mul = _pair("ff>f")
    mul_add_tanh = _pair("fff>f")
    mul_add_logistic = _pair("fff>f")
    mul_sum = _pair("ff>f", form=Form.ALONG)
    contract_add = _pair("fff>f", form=Form.STRIDED)
    # first * second * the derivative of the function where its value is third
    tanh_slope = Definition("fff>f")
    logistic_slope = Definition("fff>f")

    @property
    def form(self) -> Form:
        return self.value.form

    @property
    def instruction(self) -> str:
        return self.value.instruction or self.name

    def result_type(self, *operands: np.dtype) -> np.dtype:
        """Raises if the operands have other types than the table says."""
        letters, result = self.value.types.split(">")
        letters = letters * len(operands) if self is Op.join else letters
        types = {"f": FLOAT, "i": INT}
        for letter, dtype in zip(letters, operands, strict=True):
            if types.setdefault(letter, dtype) != dtype:
                raise TypeError(f"{self.name} takes {letters}, got {', '.join(map(str, operands))}")
        return types[result]


# For a primitive's name and the type that holds its operands.
OF_PRIMITIVE = {
    (op.value.primitive, INT if op.value.types[0] == "i" else FLOAT): op
    for op in Op
    if op.value.primitive
}
PAIRS = {op.name: op for op in Op if op.value.is_pair}


def held_as(dtype: Any) -> np.dtype:
    """The type in which a graph holds one of JAX's."""
    return INT if jnp.issubdtype(dtype, jnp.integer) else FLOAT
