"""Reports as objects."""

import functools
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
    max_error: float | None = None  # the largest relative L2 error that it excuses; the default is by cause


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Where an engine diverged, and why."""

    scenario: str
    step: int
    seq: int
    layer: int | None  # None for embed, final_norm, logits and control failures
    stage: str | None  # None for a control failure, such as a crash
    score: float | None  # in units of rounding noise; None if there is none, or it is not finite
    cause: str
    message: str
    candidates: list[str]  # for the cause "unexplained": those that the taps cannot separate
    sites: list[str]  # the places that fit the cause equally well
    source: str | None  # under a PyTorch reference, the line of the model that the engine departs from
    layers: list[int]  # all that have this same mistake, if there are several
    ranks: list[int]  # of a parallel engine, those at fault
    mapping: dict[str, Any] | None  # the engine's own layout, under which the tensor passes
    unseen: str | None  # earlier rows that were not tapped, and may hold the bug
    formula: str | None = None  # what the stage should be, such as "output = mixer_residual + mlp_out"
    tapped_at: str | None = None  # the file and line of the engine's tap, such as "model.py:212"
    last_sound: str | None = None  # the tensor that passed just before it, in the same step
    last_sound_at: str | None = None  # the file and line of that one's tap
    follows_omitted: bool = False  # only a part was judged, and an earlier divergence may lie outside it


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Consecutive steps of one sequence, and the positions of the tokens that are meant."""

    seq: int
    steps: range
    positions: range


@dataclass(frozen=True, kw_only=True)
class Region:
    """Some rows of some layers."""

    embed: bool
    layers: list[int]
    head: bool  # the final norm and the logits
    rows: list[Rows]


@dataclass(frozen=True, kw_only=True)
class JudgedPart:
    """What was and was not judged of a trace."""

    judged: list[Region]
    omitted: list[Region]
    share: str | None  # such as "2/4"
    merged: int  # how many parts it was made of; 0 if it is one itself
    slow: str | None  # if much had to be replayed to reach it: what to trace to avoid that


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
    part: JudgedPart | None = None


@dataclass(frozen=True, kw_only=True)
class ComparedTensor:
    """One tensor of one sequence in one step. A figure that is not finite is None."""

    scenario: str
    step: int
    seq: int
    layer: int | None
    stage: str
    status: Literal["pass", "diverged", "waived"]
    score: float | None
    max_abs: float | None
    relative_l2: float | None
    cosine: float | None
    accumulated: float | None  # relative L2 against the reference's own run; None if not measured


@dataclass(frozen=True, kw_only=True)
class WrongWeight:
    """A tensor or a setting in which two checkpoints differ."""

    name: str
    layer: int | None
    stage: str | None
    score: float | None  # as a multiple of what rounding and quantisation allow
    cause: str
    message: str
    name_in_a: str | None  # what the files call it, where that is known
    name_in_b: str | None


def _select(kind: Any, data: Any) -> Any:
    """A dataclass from the JSON fields that it has, or a list of them."""
    if kind is range:  # from the first and the last
        return range(data[0], data[1] + 1) if data else range(0)
    if data is None:
        return None
    if isinstance(data, list):
        return [_select(kind, item) for item in data]
    names = [field.name for field in fields(kind)]
    return kind(**{n: _select(_NESTED[n], data[n]) if n in _NESTED else data[n] for n in names})


_NESTED = {
    "first": Finding,
    "impact": Impact,
    "part": JudgedPart,
    "judged": Region,
    "omitted": Region,
    "rows": Rows,
    "steps": range,
    "positions": range,
}


class _Judged:
    """It is true only if it is a pass, and prints as the command does."""

    def __init__(self, document: str, text: str, exception: BaseException | None) -> None:
        self._text = text.rstrip()
        #: The whole JSON report, as text and as a dict.
        self.json = document
        self.data: dict[str, Any] = json.loads(document)
        self.verdict: Verdict = self.data["verdict"]
        self.compared: int = self.data["compared"]
        #: The first exception that a Python engine raised, with its traceback.
        self.exception = exception

    def assert_passed(self) -> None:
        """Raises AssertionError, whose message is the diagnosis, unless the verdict is a pass."""
        __tracebackhide__ = True
        if not self:
            # pytest's summary shows only the first line, so the verdict goes before the facts.
            facts, _, verdict = self._text.rpartition("\n\n")
            raise AssertionError(f"{verdict}\n\n{facts}") from self.exception

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        return self._text


class WeightsReport(_Judged):
    """What `weights` returns."""

    def __init__(self, document: str, text: str, exception: BaseException | None) -> None:
        super().__init__(document, text, exception)
        self.first: WrongWeight | None = _select(WrongWeight, self.data["first"])
        self.divergences: list[WrongWeight] = [_select(WrongWeight, w) for w in self.data["divergences"]]

    def __repr__(self) -> str:
        about = f"{self.first.name}: {self.first.cause}" if self.first else f"{self.compared} tensors"
        return f"<WeightsReport {self.verdict}: {about}>"


class Report(_Judged):
    """What `run`, `check`, `merge` and `diff` return. It is true only if it is a pass."""

    def __init__(self, document: str, text: str, exception: BaseException | None) -> None:
        super().__init__(document, text, exception)
        #: Why it is inconclusive.
        self.reason: str | None = self.data["reason"]
        #: What a pass has not seen.
        self.unchecked: str | None = self.data["unchecked"]
        #: None, unless a part of the trace was chosen, or parts were merged.
        self.part: JudgedPart | None = _select(JudgedPart, self.data["part"])
        #: The conventions in force, each with its relative effect on the last layer's output, if measured.
        self.conventions: dict[str, float | None] = {c["name"]: c["effect"] for c in self.data["conventions"]}
        self.first: Finding | None = _select(Finding, self.data["first"])
        #: The earliest of each tensor name, in each scenario.
        self.divergences: list[Finding] = [_select(Finding, f) for f in self.data["divergences"]]
        self.impact: Impact | None = _select(Impact, self.data["impact"])
        self.scenarios: list[ScenarioResult] = [_select(ScenarioResult, s) for s in self.data["scenarios"]]

    @functools.cached_property
    def tensors(self) -> list[ComparedTensor]:
        """Every compared tensor, by scenario, by step and then in dataflow order."""
        return [_select(ComparedTensor, tensor) for tensor in self.data["tensors"]]

    def __repr__(self) -> str:
        first, part = self.first, " in a part" * bool(self.part and self.part.omitted)
        if first is None:
            return f"<Report {self.verdict}{part}: {self.reason or f'{self.compared} tensors'}>"
        layer = "" if first.layer is None else f"layers.{first.layer}."
        tensor = f", {layer}{first.stage}" if first.stage else ""
        return f"<Report diverged{part}: {first.scenario}, step {first.step}{tensor}: {first.cause}>"
