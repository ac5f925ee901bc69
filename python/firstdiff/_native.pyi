from typing import Literal, overload

from numpy.typing import ArrayLike

from ._host import Host
from ._reference import Matrix, Reference

version: str

class EngineFailed(Exception): ...

class EngineInfo:
    def __init__(
        self,
        *,
        name: str,
        gpu: str,
        precision: str,
        conventions: list[str],
        capabilities: list[str],
        max_rollback: int,
    ) -> None: ...

class Sink:
    def tensor(
        self, seq: int, name: str, dtype: str, shape: tuple[int, ...], data: memoryview, /
    ) -> None: ...
    def recomputed(self, position: int, /) -> None: ...
    def did(self, op: str, /) -> None: ...
    def token(self, token: int, /) -> None: ...

class TraceFile:
    def __init__(self, path: bytes, /) -> None: ...
    def keys(self) -> list[tuple[str, int, int]]: ...
    def events(self) -> str: ...
    def read(self, name: str, event: int, seq: int, /) -> tuple[str, list[int], bytes]: ...

class ModelChoice:
    @overload
    def __init__(self, name: bytes, /) -> None: ...
    @overload
    def __init__(
        self,
        blocks: Reference,
        *,
        path: bytes,
        family: str,
        fingerprint: str,
        schema: str,
        conventions: dict[str, str],
    ) -> None: ...

class EngineChoice:
    def __init__(
        self,
        *,
        name: bytes,
        precision: bytes | None,
        options: dict[bytes, bytes],
        fault: bytes,
        timeout: float | None,
    ) -> None: ...

class ScenarioChoice:
    def __init__(
        self, *, name: bytes, json: str | None, tokens: list[int] | None, decode: int | None, seed: int
    ) -> None: ...

class Allowances:
    def __init__(
        self, *, conventions: list[bytes], no_conventions: bool, waivers_file: bytes | None, waivers_json: str
    ) -> None: ...

class Capture:
    def __init__(self, *, layers: bytes | None, stages: bytes | None, states_every: int) -> None: ...

# A stage of the block, such as "output"; or a stage and the words for a value on the way to it, which a
# diagnosis quotes, such as ("output", "the gate").
_Site = str | tuple[str, str]
_Function = Literal["identity", "sigmoid", "silu", "softplus", "tanh", "exp", "gelu", "gelu_tanh", "relu"]
_Departure = Literal["order", "function", "term", "layout", "mapping", "scale"]

class Segment:
    """Consecutive tokens of one sequence, among the rows of a Pass. There may be none."""

    @property
    def first(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def position(self) -> int: ...

class Pass:
    """One evaluation of one block, on rows that may come from several steps and sequences.

    It mirrors reference/pass.h. A wrong name or shape raises InputError.
    """

    @property
    def segments(self) -> list[Segment]: ...

    # Each of these rounds its result as an activation and, if the site is a stage, makes that tensor.
    def value(self, site: _Site, x: ArrayLike, /) -> Matrix: ...
    def linear(self, site: _Site, x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Matrix:
        """x Wᵀ + b. Each product of a block needs a site of its own."""
    def norm(
        self,
        site: _Site,
        x: ArrayLike,
        weight: ArrayLike | None = None,
        *,
        eps: float,
        offset: float = 0,
        bias: ArrayLike | None = None,
        centred: bool = False,
        group: int = 0,
    ) -> Matrix:
        """RMSNorm, or LayerNorm if centred, of each `group` channels: by default the weight's length."""
    def activate(self, site: _Site, function: _Function, x: ArrayLike, /) -> Matrix: ...
    def add(self, site: _Site, a: ArrayLike, b: ArrayLike, /) -> Matrix: ...
    def multiply(self, site: _Site, a: ArrayLike, b: ArrayLike, /) -> Matrix: ...
    def rotate(
        self,
        site: _Site,
        x: ArrayLike,
        frequencies: ArrayLike,
        *,
        head_size: int,
        theta: float,
        interleaved: bool = False,
    ) -> Matrix: ...

    # These keep the accumulator's precision, and make no tensor.
    def inner(self, site: tuple[str, str], x: ArrayLike, /) -> Matrix: ...
    def dot(self, site: _Site, a: ArrayLike, b: ArrayLike, *, transposed: bool = False) -> Matrix:
        """a b, or a bᵀ."""
    def causal_softmax(self, site: _Site, segment: Segment, scores: ArrayLike, *, reach: int = 0) -> Matrix:
        """The scores have a column for each position so far. A token sees `reach` of them, or 0 for all."""

    # These do no arithmetic.
    def heads(self, site: _Site, count: int, sources: int, *, tiled: bool = False) -> list[int]:
        """Which of the shared heads each of `count` heads reads."""
    def parameters(self, site: tuple[str, str], values: ArrayLike, /) -> Matrix:
        """A small weight, as the engine may hold it. A vector becomes one row."""
    def earlier(self, site: tuple[str, str], tensor: str, /) -> Matrix:
        """A tensor of an earlier layer, such as "layers.0.v_proj"."""
    def departs(self, stage: str, text: str, kind: _Departure, /) -> bool:
        """Offers the diagnosis a wrong turn, which the text describes. It is true while that is tried."""

    # Each state is written once for each segment, in their order.
    def extend(self, state: str, segment: Segment, x: ArrayLike, /) -> Matrix:
        """Adds the segment's rows of x to a cache or a window. Returns the rows that it had, then those."""
    def load(self, state: str, segment: Segment, /) -> Matrix:
        """An accumulated state before the segment."""
    def carry(self, state: str, value: ArrayLike, /) -> Matrix:
        """Rounds an accumulated state between two tokens."""
    def store(self, state: str, segment: Segment, value: ArrayLike, /) -> None: ...

def main(words: list[bytes], host: Host, /) -> int: ...
def serve(host: Host, /) -> None: ...
def run(
    host: Host,
    model: ModelChoice,
    engine: EngineChoice,
    scenario: ScenarioChoice,
    allowances: Allowances,
    capture: Capture,
    max_kl: float | None,
    require_all: bool,
    out: bytes | None,
    /,
) -> tuple[str, str]: ...
def check(
    host: Host,
    model: ModelChoice,
    trace: bytes,
    allowances: Allowances,
    max_kl: float | None,
    out: bytes | None,
    /,
) -> tuple[str, str]: ...
def diff(
    host: Host, a: bytes, b: bytes, atol: float, rtol: float, model: ModelChoice | None, out: bytes | None, /
) -> tuple[str, str]: ...
def weights(host: Host, a: bytes, b: bytes, /) -> tuple[str, str]: ...
def record(
    host: Host,
    model: ModelChoice,
    engine: EngineChoice,
    scenario: ScenarioChoice,
    capture: Capture,
    out: bytes,
    /,
) -> str: ...
def shrink(
    host: Host, model: ModelChoice, engine: EngineChoice, scenario: ScenarioChoice, allowances: Allowances, /
) -> str | None: ...
def make_model(preset: bytes, folder: bytes, seed: int, /) -> None: ...
def withdraw_reports(folder: bytes, /) -> None: ...
def models() -> list[str]: ...
def scenarios() -> list[str]: ...
