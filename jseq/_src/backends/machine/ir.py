"""Writes LLVM IR. A `Value` is one number, or a vector with one number in each lane.

Operations are LLVM's, so a shift must be in range and a divisor not zero. Floats round after each
one. An operation that is repeated is written once, and those on constant integers are folded.
"""

import collections
import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

BOOL, I32, I64, U8, U32, U64, F32, F64 = map(np.dtype, "? i4 i8 u1 u4 u8 f4 f8".split())  # noqa: SIM905
# The functions in the table that the handler passes, in its order.
LIBRARY = "sin", "cos", "tan", "fmod", "lgamma", "erf", "erfc", "log", "pow", "powf"

_current: contextvars.ContextVar["Code"] = contextvars.ContextVar("code")


class Code:
    """The body of one function. Within `with`, all operations on values are written to it."""

    def __init__(self, vector_bytes: int = 0, long_axis: int = 0) -> None:
        self.vector_bytes = vector_bytes
        self.long_axis = long_axis  # the size of the axes to vectorise along, if there are no rows
        # These change a function's last bits, so they hold for all the code: equal arguments must
        # give equal results. With several vectors at once, a long chain costs nothing.
        self.hides_latency = False
        self.calls_library = False  # for logarithms and powers
        self.start: list[str] = []  # its allocas
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.known: collections.ChainMap[str, str] = collections.ChainMap()
        self.scratch = 0  # bytes
        # About how many instructions it executes, by the fields of `costs.MachineWork`.
        self.work: dict[str, float] = collections.defaultdict(float)
        self._field = "instructions"
        self._repeats = 1.0  # how often the present block runs
        self._count = 0

    def __enter__(self) -> "Code":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    @property
    def is_in_loop(self) -> bool:
        return self._repeats != 1

    def add_work(self, count: float) -> None:
        self.work[self._field] += count * self._repeats

    @contextlib.contextmanager
    def counted_as(self, field: str) -> Iterator[None]:
        outer, self._field = self._field, field
        yield
        self._field = outer

    @contextlib.contextmanager
    def scope(self, repeats: float = 1) -> Iterator[None]:
        """For a block whose values cannot be used after it."""
        outer = self.known, self._repeats
        self.known, self._repeats = self.known.new_child(), self._repeats * repeats
        yield
        self.known, self._repeats = outer

    def placeholder(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """A place to come back to. What is written within the context goes there."""
        lines, place, repeats = self.lines, len(self.lines), self._repeats
        lines.append("")

        @contextlib.contextmanager
        def there() -> Iterator[None]:
            later = self.lines, self.known, self._repeats
            self.lines, self.known, self._repeats = [], collections.ChainMap(), repeats
            yield
            lines[place] = "\n".join([lines[place], *self.lines])
            self.lines, self.known, self._repeats = later

        return there


def code() -> Code:
    return _current.get()


def statement(text: str) -> None:
    code().lines.append(text)
    code().add_work(1)


def instruction(text: str, is_pure: bool = True, work: float = 1) -> str:
    """The name of its result."""
    own = code()
    if not (is_pure and (name := own.known.get(text))):
        own.lines.append(f"{(name := '%' + own.name())} = {text}")
        own.add_work(work)
        if is_pure:
            own.known[text] = name
    return name


@functools.cache
def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    one = {F32: "float", F64: "double", BOOL: "i1"}.get(dtype, f"i{8 * dtype.itemsize}")
    return one if lanes == 1 else f"<{lanes} x {one}>"


def _binary(name: str, reflected: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    return lambda a, b: binary(name, b, a) if reflected else binary(name, a, b)


class Value:
    """A Python number that meets one takes its dtype, and a scalar is repeated for each lane."""

    __slots__ = ("dtype", "first", "lanes", "name", "number", "source")
    __array_ufunc__ = None  # so that a NumPy scalar leaves an operation to it

    def __init__(self, name: str, dtype: np.dtype, lanes: int = 1, number: Any = None) -> None:
        self.name, self.dtype, self.lanes, self.number = name, dtype, lanes, number
        self.first: Value | None = None  # if its lanes count up from that
        self.source: tuple[Value, int] | None = None  # if it is a lane of a vector

    def __str__(self) -> str:
        return f"{type_of(self.dtype, self.lanes)} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the code runs")

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __mod__, __lshift__, __rshift__ = _binary("rem"), _binary("shl"), _binary("shr")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return self.like(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ constant(~np.zeros((), self.dtype), self.dtype)

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if self.dtype.kind == "f" else where(self < 0, -self, self)

    def like(self, text: str, dtype: np.dtype | None = None) -> "Value":
        return Value(instruction(text), dtype or self.dtype, self.lanes)

    def astype(self, dtype: np.dtype) -> "Value":
        """A float must be within the range of an integer that it becomes."""
        old, is_wider = self.dtype, self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if dtype in (old, BOOL):
            return self if dtype == old else self != 0
        if self.number is not None and old.kind != "f":
            return constant(self.number.astype(dtype), dtype).spread(self.lanes)
        if type_of(old) == type_of(dtype):
            return Value(self.name, dtype, self.lanes)
        how = {
            (True, True): "fpext" if is_wider else "fptrunc",
            (True, False): "fptosi" if dtype.kind == "i" else "fptoui",
            (False, True): "sitofp" if old.kind == "i" else "uitofp",
            (False, False): ("sext" if old.kind == "i" else "zext") if is_wider else "trunc",
        }[old.kind == "f", dtype.kind == "f"]
        return self.like(f"{how} {self} to {type_of(dtype, self.lanes)}", dtype)

    def view(self, dtype: np.dtype) -> "Value":
        """The same bits."""
        if type_of(dtype) == type_of(self.dtype):
            return self.astype(dtype)
        return self.like(f"bitcast {self} to {type_of(dtype, self.lanes)}", dtype)

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes or lanes == 1:
            return self
        assert self.lanes == 1, "vectors of two lengths"
        if self.number is not None:
            return Value(f"splat ({self})", self.dtype, lanes, self.number)
        kind = type_of(self.dtype, lanes)
        one = instruction(f"insertelement {kind} poison, {self}, i32 0")
        text = f"shufflevector {kind} {one}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return Value(instruction(text), self.dtype, lanes)

    def lane(self, n: "int | Value") -> "Value":
        if self.lanes == 1 or self.number is not None:
            return self if self.lanes == 1 else constant(self.number, self.dtype)
        place = constant(n, I64) if isinstance(n, int) else n
        result = Value(instruction(f"extractelement {self}, {place}", work=0.25), self.dtype)
        result.source = (self, n) if isinstance(n, int) else None
        return result

    def picked(self, lanes: Sequence[int], more: "Value | None" = None) -> "Value":
        """The lanes of `more` are numbered after its own."""
        if 1 in (len(lanes), self.lanes) or list(lanes) == list(range(self.lanes)):
            return self.lane(lanes[0]) if len(lanes) == 1 else self
        places = f"<{len(lanes)} x i32> <{', '.join(f'i32 {n}' for n in lanes)}>"
        text = f"shufflevector {self}, {self if more is None else more}, {places}"
        return Value(instruction(text), self.dtype, len(lanes))


Operand = Value | float


def constant(number: Any, dtype: np.dtype) -> Value:
    with np.errstate(over="ignore"):
        number = np.asarray(number).astype(dtype)[()]
    text = f"0x{np.float64(number).view(U64):016X}" if dtype.kind == "f" else str(int(number))
    return Value(text, dtype, 1, number)


def counting(first: Value, lanes: int) -> Value:
    """`first`, `first + 1` and so on. Memory at such indices is read as one vector."""
    if lanes == 1:
        return first
    steps = f"<{', '.join(f'{type_of(first.dtype)} {n}' for n in range(lanes))}>"
    with code().counted_as("free"):  # It is mostly an address, and never computed.
        result = first.spread(lanes).like(f"add {first.spread(lanes)}, {steps}")
    result.first = first
    return result


def packed(scalars: Sequence[Value]) -> Value:
    first, sources = scalars[0], [a.source for a in scalars if a.source]
    if len({a.name for a in scalars}) == 1:
        return first
    if len(sources) == len(scalars) and all(vector is sources[0][0] for vector, _ in sources):
        return sources[0][0].picked([n for _, n in sources])
    result = Value("poison", first.dtype, len(scalars))
    for n, a in enumerate(scalars):
        result = result.like(f"insertelement {result}, {a}, i32 {n}")
    return result


def across(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Its lanes, combined in a fixed order."""
    if (half := vector.lanes // 2) == 0:
        return vector
    halves = combine(*(vector.picked(range(n, n + half)) for n in (0, half))).spread(half)
    joined = across(combine, halves)
    return combine(joined, vector.lane(2 * half)) if vector.lanes % 2 else joined


def alike(*operands: Operand) -> list[Value]:
    values = [a for a in operands if isinstance(a, Value)]
    dtype, lanes = values[0].dtype, max(a.lanes for a in values)
    return [(a if isinstance(a, Value) else constant(a, dtype)).spread(lanes) for a in operands]


_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_FOLDED = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", *_COMPARISONS)},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift},
}


def binary(name: str, left: Operand, right: Operand, may_fuse: bool = False) -> Value:
    """With `may_fuse`, a product and a sum of floats may be rounded only once, as in XLA."""
    for ramp, other in ((left, right), (right, left)) if name == "add" else ():
        if isinstance(ramp, Value) and ramp.first is not None and getattr(other, "lanes", 1) == 1:
            return counting(ramp.first + other, ramp.lanes)
    a, b = alike(left, right)
    assert a.dtype == b.dtype, f"{name} of {a.dtype} and {b.dtype}"
    is_float, sign = a.dtype.kind == "f", "s" if a.dtype.kind == "i" else "u"
    if not is_float and a.number is not None and b.number is not None and name in _FOLDED:
        with np.errstate(over="ignore"):
            number = _FOLDED[name](a.number, b.number)
        return constant(number, number.dtype).spread(a.lanes)
    if name in _COMPARISONS:
        test = (
            f"fcmp {'u' if name == 'ne' else 'o'}"
            if is_float
            else f"icmp {sign * (name not in ('eq', 'ne'))}"
        )
        return a.like(f"{test}{name} {a}, {b.name}", BOOL)
    if is_float:
        code().add_work(7 * (name == "div"))
        return a.like(f"f{name}{' contract' * may_fuse} {a}, {b.name}")
    if (identity := {"add": 0, "or": 0, "mul": 1}.get(name)) is not None and identity in (
        a.number,
        b.number,
    ):
        return (
            b
            if a.number == identity
            else left
            if isinstance(left, Value) and left.lanes == a.lanes
            else a
        )
    name = {"div": sign + "div", "rem": sign + "rem", "shr": "ashr" if sign == "s" else "lshr"}.get(
        name, name
    )
    return a.like(f"{name} {a}, {b.name}")


def where(flag: Value, yes: Operand, no: Operand) -> Value:
    a, b = alike(yes, no)
    if flag.number is not None or a.name == b.name:
        return a if flag.number else b
    a, b = a.spread(flag.lanes), b.spread(flag.lanes)
    return a.like(f"select {flag}, {a}, {b}")


def call(name: str, result: str, arguments: Sequence[str]) -> str:
    """Of an intrinsic. Each argument is its type and its name."""
    types = (
        text.split(" splat")[0] if " splat" in text else text.rpartition(" ")[0]
        for text in arguments
    )
    code().declarations[f"declare {result} @llvm.{name}({', '.join(types)})"] = None
    return f"call {result} @llvm.{name}({', '.join(arguments)})"


def suffix_of(a: Value) -> str:
    """How the names of intrinsics give its type."""
    bits = 1 if a.dtype == BOOL else 8 * a.dtype.itemsize
    return f"{f'v{a.lanes}' * (a.lanes > 1)}{'f' if a.dtype.kind == 'f' else 'i'}{bits}"


def intrinsic(name: str, *operands: Operand) -> Value:
    """One whose operands and result have one type, such as "sqrt", "fma" or "smax"."""
    a, *_ = values = alike(*operands)
    return a.like(call(f"{name}.{suffix_of(a)}", type_of(a.dtype, a.lanes), list(map(str, values))))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fma", a, b, c)


def any_lane(flag: Value) -> Value:
    if flag.lanes == 1:
        return flag
    return Value(instruction(call(f"vector.reduce.or.{suffix_of(flag)}", "i1", [str(flag)])), BOOL)


def transposed(square: Sequence[Value]) -> list[Value]:
    """Of a power of two of vectors. Each round swaps a bit of a vector's number and a lane's."""
    rows, count = list(square), len(square)
    for bit in (1 << n for n in range(count.bit_length() - 1)):
        low = [n - bit + count if n & bit else n for n in range(count)]
        for n in (n for n in range(count) if not n & bit):
            a, b = rows[n], rows[n + bit]
            rows[n], rows[n + bit] = a.picked(low, b), a.picked([k + bit for k in low], b)
    return rows


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, first: Value, lanes: int = 1) -> None:
        self.dtype, self.lanes, self._name = first.dtype, max(lanes, first.lanes), code().name()
        code().start.append(f"%{self._name} = alloca {type_of(self.dtype, self.lanes)}")
        self.set(first)

    def get(self) -> Value:
        text = f"load {type_of(self.dtype, self.lanes)}, ptr %{self._name}"
        return Value(instruction(text, is_pure=False, work=0), self.dtype, self.lanes)

    def set(self, value: Value) -> None:
        assert value.dtype == self.dtype and value.lanes in (1, self.lanes), "another type"
        code().lines.append(f"store {value.spread(self.lanes)}, ptr %{self._name}")


@contextlib.contextmanager
def when(flag: Value, chance: float = 1) -> Iterator[None]:
    own = code()
    then, end = own.name(), own.name()
    own.lines += [f"br {flag}, label %{then}, label %{end}", f"{then}:"]
    with own.scope(chance):
        yield
    own.lines += [f"br label %{end}", f"{end}:"]


@contextlib.contextmanager
def repeating(expected: float) -> Iterator[Callable[[Value], None]]:
    """A loop. It gives a function that leaves the loop unless a flag holds."""
    own = code()
    top, end = own.name(), own.name()

    def go_on_if(flag: Value) -> None:
        own.lines += [f"br {flag}, label %{(rest := own.name())}, label %{end}", f"{rest}:"]

    own.lines += [f"br label %{top}", f"{top}:"]
    with own.scope(expected):
        yield go_on_if
    own.lines += [f"br label %{top}", f"{end}:"]


@contextlib.contextmanager
def counted(count: Operand, start: Operand = 0) -> Iterator[Value]:
    """A loop from `start` to `count`, which runs at least once."""
    if isinstance(count, int) and isinstance(start, int) and count == start + 1:
        yield constant(start, I64)
        return
    counter = Variable(start if isinstance(start, Value) else constant(start, I64))
    with repeating(count if isinstance(count, int) else 1) as go_on_if:
        yield (n := counter.get())
        counter.set(following := n.like(f"add nuw nsw {n}, 1"))
        go_on_if(following < count)


def rarely(flag: Value, compute: Callable[[], Value], otherwise: Value) -> Value:
    """`where(flag, compute(), otherwise)`, which skips `compute` if no lane needs it."""
    result = Variable(otherwise, flag.lanes)
    with when(any_lane(flag), 0):
        result.set(where(flag, compute(), otherwise))
    return result.get()


def from_library(name: str, *operands: Value, work: float = 100) -> Value:
    """The C library's function, called for each lane."""
    dtype = F32 if operands[0].dtype == F32 and f"{name}f" in LIBRARY else F64
    first, *_ = given = alike(*(a.astype(dtype) for a in operands))
    number, kind = LIBRARY.index(name + "f" * (dtype == F32)), type_of(dtype)
    place = instruction(f"getelementptr ptr, ptr %library, i64 {number}")
    function, result = instruction(f"load ptr, ptr {place}"), Variable(first)
    with counted(first.lanes) as n:
        arguments = ", ".join(str(a.lane(n)) for a in given)
        one = instruction(f"call {kind} {function}({arguments})", work=work)
        text = f"insertelement {result.get()}, {kind} {one}, {n}"
        result.set(first.like(text) if first.lanes > 1 else Value(one, dtype))
    return result.get().astype(operands[0].dtype)
