"""Runs an inference engine beside a float64 reference, and names the first tensor that is wrong."""

from ._engine import Engine, EngineConfig, EngineInfo, Generation, Tap
from ._errors import AdapterError, EngineError, InputError
from ._jobs import check, diff, make_model, make_model_like, models, record, run, scenarios, shrink, weights
from ._native import version as _version
from ._report import (
    ComparedTensor,
    Finding,
    Impact,
    Report,
    ScenarioResult,
    Waiver,
    WeightsReport,
    WrongWeight,
)
from ._scenario import Scenario
from ._trace import Trace

__version__ = _version

__all__ = [
    "AdapterError",
    "ComparedTensor",
    "Engine",
    "EngineConfig",
    "EngineError",
    "EngineInfo",
    "Finding",
    "Generation",
    "Impact",
    "InputError",
    "Report",
    "Scenario",
    "ScenarioResult",
    "Tap",
    "Trace",
    "Waiver",
    "WeightsReport",
    "WrongWeight",
    "check",
    "diff",
    "make_model",
    "make_model_like",
    "models",
    "record",
    "run",
    "scenarios",
    "shrink",
    "weights",
]
