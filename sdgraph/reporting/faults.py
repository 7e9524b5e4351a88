"""What a bisection found out about a failing backend, as data. runtime/bisection/ does the bisecting."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field

from sdgraph._errors import InputError

BUDGET_VARIABLE = "SDGRAPH_BISECT_SECONDS"
_DEFAULT_BUDGET_SECONDS = 600.0
CACHE_KIND = "faults"  # of the disk cache's entries
SCRIPT, REPORT = "reproduce.py", "report.md"  # the files in a reproducer's folder

# How a backend can fail. Each completes the sentence "The backend ... on this operator."
RAISES, MISCOMPUTES, CRASHES, HANGS = "raises an error", "gives a wrong result", "crashes", "hangs"
# The workarounds, in the order in which they are tried. Each completes the sentence "This operator runs ...".
DECOMPOSED, IN_FLOAT32, EAGERLY, ON_HOST = WORKAROUNDS = ("decomposed", "in float32", "eagerly", "on the CPU")


def budget_seconds() -> float:
    """The time that one runner, or one supervisor, may spend on bisections in all."""
    setting = os.environ.get(BUDGET_VARIABLE) or _DEFAULT_BUDGET_SECONDS
    try:
        if float(setting) >= 0:
            return float(setting)
    except ValueError:
        pass
    raise InputError(f"{BUDGET_VARIABLE} must be a number of seconds, such as 600, or 0 to turn bisection off")


@dataclass(frozen=True)
class Failure:
    """How one build or run on a backend went wrong."""

    symptom: str  # RAISES, MISCOMPUTES, CRASHES or HANGS
    error: str  # in one line
    details: str = ""  # the whole message, for the vendor


@dataclass(frozen=True)
class Fault:
    """An operator that a backend fails on."""

    operator: str  # such as "aten.group_norm"
    operands: str  # such as "float16[2, 320, 64, 64], 32"
    module: str  # the path of the submodule that calls the operator; "" for the wrapped module itself
    partners: str  # the other operators that must be in the same graph for the fault to show; usually ""
    symptom: str
    error: str
    details: str
    pattern: str  # says which nodes get the workaround; see `patterns_of` in runtime/bisection/graphs.py
    workaround: str | None = None  # None if none of WORKAROUNDS helps
    reproducer: str = ""  # the folder with the script and the report for the vendor

    @property
    def sentence(self) -> str:
        where, together = f" in {self.module}" * bool(self.module), f", together with {self.partners}"
        call = f"{self.operator}({self.operands})"
        return f"The backend {self.symptom} on {call}{where}{together if self.partners else ''}."

    def added_to(self, fallback: dict[str, str]) -> dict[str, str]:
        """Return a fallback's entry in the report, with this fault as its cause."""
        send = f"Send the report and the script in {self.reproducer} to the backend's vendor."
        facts = {"operator": self.operator, "operands": self.operands, "module": self.module}
        fallback = _with_cause(fallback, "operator_fault", self.sentence, send if self.reproducer else "")
        return fallback | facts | {"reproducer": self.reproducer}


class Conclusion(enum.Enum):
    """How a bisection ended. Each value is the sentence that the log gets."""

    WORKED_AROUND = ""
    NO_WORKAROUND = "No workaround passed."
    INSTALLATION = "Even a graph of one operator fails on this backend, so the installation is at fault, not the model."
    UNSUPPORTED_TYPE = "Even a graph of one operator fails in this half-precision type, so use another precision."
    INTERMITTENT = "The fault is intermittent: it did not recur when the same work was repeated."
    NOT_LOCATED = "Bisection found no small part of the graph that fails by itself."
    OUT_OF_TIME = "Bisection ran out of time. `sdgraph diagnose` has no time limit."


@dataclass
class BisectionResult:
    conclusion: Conclusion
    faults: list[Fault] = field(default_factory=list)  # in the order in which they were found
    trials: int = 0

    def added_to(self, fallback: dict[str, str]) -> dict[str, str]:
        """Return the entry of a fallback to the next backend, with what this bisection found."""
        if self.faults:
            fallback = self.faults[-1].added_to(fallback)
        if self.conclusion in (Conclusion.INSTALLATION, Conclusion.INTERMITTENT):
            return _with_cause(fallback, self.conclusion.name.lower(), self.conclusion.value, "")
        return fallback | {"cause": f"{fallback['cause']} {self.conclusion.value}".strip()}


def _with_cause(fallback: dict[str, str], kind: str, cause: str, fix: str) -> dict[str, str]:
    """What the catalogue of errors knows about the failure is kept, and the new cause and fix follow it."""
    if fallback["kind"] == "unknown":
        return fallback | {"kind": kind, "cause": cause, "fix": fix or fallback["fix"]}
    return fallback | {"cause": f"{fallback['cause']} {cause}", "fix": f"{fallback['fix']} {fix}".strip()}
