"""What an implementation gives for one prefill."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Values = dict[str, NDArray[Any]]  # by the dataset's name, such as state/0/k


class Result(NamedTuple):
    source: str  # the implementation and its version
    values: Values


class Failure(Exception):
    """The values cannot be computed."""
