"""Reports as objects."""

import json
from dataclasses import dataclass, fields
from typing import Any, Literal

Verdict = Literal["pass", "diverged", "inconclusive", "skipped"]


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """A divergence to let pass. It needs a layer, a stage or a cause; what is left out matches anything."""

    reason: str
    layer: int | None = None
    stage: str | None = None
    cause: str | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Where an engine first diverged, and why."""

    scenario: str
    step: int
    seq: int
    layer: int | None  # None for embed, final_norm, logits and control failures
    stage: str | None  # None for a control failure, such as a crash
    score: float | None  # in units of rounding noise; None if there is none, or it is not finite
    cause: str
    message: str
    candidates: list[str]  # for the cause "unexplained": those that the taps cannot separate


@dataclass(frozen=True, kw_only=True)
class Impact:
    """How far the engine's logits are from those of the reference."""

    max_kl: float | None  # in nats; None if the engine's logits are not finite
    top1_agreement: float


@dataclass(frozen=True, kw_only=True)
class ScenarioResult:
    name: str
    verdict: Verdict
    reason: str | None  # why it is inconclusive or skipped
    compared: int  # tensors
    first: Finding | None
    impact: Impact | None


def _select(kind: Any, data: dict[str, Any] | None) -> Any:
    """A dataclass from the JSON fields that it has."""
    if data is None:
        return None
    nested = {"first": Finding, "impact": Impact}
    names = [field.name for field in fields(kind)]
    return kind(**{n: _select(nested[n], data[n]) if n in nested else data[n] for n in names})


class Report:
    """What `run` and `check` return. It is true only if it is a pass, and prints as the command does."""

    def __init__(self, document: str, text: str, exception: BaseException | None) -> None:
        self._text = text.rstrip()
        #: The whole report, as `--json` prints it.
        self.data: dict[str, Any] = json.loads(document)
        self.verdict: Verdict = self.data["verdict"]
        #: Why it is inconclusive.
        self.reason: str | None = self.data["reason"]
        self.compared: int = self.data["compared"]
        self.first: Finding | None = _select(Finding, self.data["first"])
        self.impact: Impact | None = _select(Impact, self.data["impact"])
        self.scenarios: list[ScenarioResult] = [_select(ScenarioResult, s) for s in self.data["scenarios"]]
        #: The first exception that a Python engine raised, with its traceback.
        self.exception = exception

    def assert_passed(self) -> None:
        """Raises AssertionError, whose message is the diagnosis, unless the verdict is a pass."""
        __tracebackhide__ = True
        if not self:
            # pytest's summary shows only the first line, so the verdict goes before the facts.
            facts, _, verdict = self._text.partition("\n\n")
            raise AssertionError(f"{verdict}\n\n{facts}") from self.exception

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        first = self.first
        if first is None:
            return f"<Report {self.verdict}: {self.reason or f'{self.compared} tensors'}>"
        layer = "" if first.layer is None else f"layers.{first.layer}."
        tensor = f", {layer}{first.stage}" if first.stage else ""
        return f"<Report diverged: {first.scenario}, step {first.step}{tensor}: {first.cause}>"
