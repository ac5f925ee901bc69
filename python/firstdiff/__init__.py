"""Runs an inference engine beside a float64 reference, and names the first tensor that is wrong."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from ._engine import Engine, EngineConfig, EngineInfo, Generation, Padding, Tap
from ._errors import AdapterError, EngineError, InputError
from ._report import (
    ComparedTensor,
    Finding,
    Impact,
    JudgedPart,
    Region,
    Report,
    Rows,
    ScenarioResult,
    Waiver,
    WeightsReport,
    WrongWeight,
)
from ._scenario import Scenario
from .importers import import_dump

if TYPE_CHECKING or importlib.util.find_spec("._native", __name__):
    from ._jobs import (
        check,
        diff,
        make_model,
        make_model_like,
        merge,
        models,
        record,
        run,
        scenarios,
        shrink,
        weights,
    )
    from ._native import version as _version
    from ._trace import Trace

    __version__ = _version

    def get_include() -> str:
        """The folder with the C headers, firstdiff_dump.h and firstdiff_engine.h."""
        return str(Path(__file__).parent / "include")

else:

    def __getattr__(name: str) -> object:
        why = ", which needs its native code: write a dump here, and check it where firstdiff is built" * (
            name in __all__
        )
        raise AttributeError(f"this installation of firstdiff has no {name}{why}")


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
    "JudgedPart",
    "Padding",
    "Region",
    "Report",
    "Rows",
    "Scenario",
    "ScenarioResult",
    "Tap",
    "Trace",
    "Waiver",
    "WeightsReport",
    "WrongWeight",
    "check",
    "diff",
    "get_include",
    "import_dump",
    "make_model",
    "make_model_like",
    "merge",
    "models",
    "record",
    "run",
    "scenarios",
    "shrink",
    "weights",
]
