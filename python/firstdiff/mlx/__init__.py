"""mlx-lm as an engine. `python -m firstdiff.mlx` runs it into a dump folder, with no native code."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._engine import MlxEngine

__all__ = ["MlxEngine"]


def __getattr__(name: str) -> Any:
    """MLX is imported only now, so that the command can say in one line that it is missing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__} has no attribute {name}")
    from ._engine import MlxEngine

    return MlxEngine
