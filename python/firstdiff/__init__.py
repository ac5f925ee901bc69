"""Runs an inference engine beside a float64 reference, and names the first tensor that is wrong."""

from ._engine import Engine, EngineConfig, EngineInfo, Generation, Tap
from ._errors import EngineError, InputError
from ._jobs import check, make_model, models, record, run, scenarios, shrink
from ._native import version as _version
from ._report import Finding, Impact, Report, ScenarioResult, Waiver
from ._scenario import Scenario
from ._trace import Trace

__version__ = _version

__all__ = [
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
    "check",
    "make_model",
    "models",
    "record",
    "run",
    "scenarios",
    "shrink",
]
