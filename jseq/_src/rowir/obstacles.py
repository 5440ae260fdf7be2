"""Why a step cannot run on a back end."""

from typing import Any, NamedTuple

from jseq._src.jax_utils.jaxprs import name_of
from jseq._src.jax_utils.primitives import unread_parameter
from jseq._src.jax_utils.source_lines import callers_of

RULE_READS_A_TRACER = "a derivative rule in the step reads a traced array"
MIXES_ROWS = "mixes the rows of the batch"
UNKNOWN = "is not among the kernel's operations"


class Obstacle(NamedTuple):
    problem: str  # It completes a sentence that starts with the primitive's name, if any.
    primitive: str = ""
    line: str = ""

    @classmethod
    def at(cls, equation: Any, problem: str) -> "Obstacle":
        return cls(problem, name_of(equation), next(iter(callers_of(equation)), ""))

    @classmethod
    def in_parameters(cls, equation: Any) -> "Obstacle | None":
        name = unread_parameter(equation)
        return cls.at(equation, f"sets {name}, which only XLA reads") if name else None

    def __str__(self) -> str:
        return f"{self.primitive} {self.problem}{self.line and ', at '}{self.line}".lstrip()


class Unsupported(Exception):
    """A step cannot be compiled. The arguments are `Obstacle`s, or one `problem` as a string."""

    @property
    def obstacles(self) -> tuple[Obstacle, ...]:
        return tuple(Obstacle(one) if isinstance(one, str) else one for one in self.args)

    def __str__(self) -> str:
        return "; ".join(map(str, self.obstacles))
