"""Writes a dump folder. It needs NumPy, and none of firstdiff's native code."""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ._arrays import as_json, float_bits
from ._caller import tap_place
from ._errors import InputError

__all__ = ["DumpWriter"]

_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"}
_STEP = re.compile(r"[0-9]+(\.safetensors|\.npz)?")


def _as_plain(value: Any) -> Any:
    """A copy made of JSON's types, so that a mistake shows at once and later changes do not."""
    return json.loads(json.dumps(value, default=as_json))


class DumpWriter:
    """Writes steps and their tensors to `folder`, which `firstdiff check` then judges:

        with DumpWriter("dump", precision={"activations": "bf16"}, engine="mine") as dump:
            dump.eval([5, 9, 2])
            dump.tensor("layers.0.output", x)
            dump.step({"op": "rollback", "count": 1})

    `fields` are the manifest's other keys, such as `engine`, `device` and `conventions`. `mapping` becomes
    mapping.json; if the folder has one that says something else, that is an error.

    The steps of an earlier dump in the folder are removed, and every other file is kept. If the folder has
    steps that this class cannot have written, or another program's manifest, nothing in it is touched.

    The folder is valid at all times, and `unfinished` until it is closed. A step's tensors appear when the
    next step starts, or when the block ends. If an exception ends it, the dump stays unfinished.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        precision: Mapping[str, Any],
        mapping: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> None:
        self.folder = Path(folder)
        if isinstance(precision, str):
            raise InputError(
                f'{self.folder}: precision is an object, such as {{"activations": "{precision}"}}'
            )
        self._fields = _as_plain({"format": "firstdiff-dump/1", **fields, "precision": dict(precision)})
        self._steps: list[dict[str, Any]] = []
        self._header: dict[str, Any] = {}  # of the current step's file
        self._values: IO[bytes] | None = None  # its data, which waits until the header is known
        self._is_open = True
        with self._naming_the_file():
            self.folder.mkdir(parents=True, exist_ok=True)
            old = self._old_steps()
            if mapping is not None:
                self._write_mapping(_as_plain(dict(mapping)))
            # The manifest goes first: one with no steps makes a reader refuse any old file that is left.
            self._write_manifest()
            for path in old:
                path.unlink()

    def eval(self, tokens: Iterable[int], *, seq: int = 0) -> None:
        """Starts a step in which sequence `seq` evaluates more tokens."""
        self.step({"op": "eval", "seq": seq, "tokens": list(tokens)})

    def step(self, step: Mapping[str, Any]) -> None:
        """Starts any step, spelt as in a scenario file."""
        self._require_open()
        plain = _as_plain(dict(step))
        with self._naming_the_file():
            self._write_tensors()
            self._steps.append(plain)
            self._write_manifest()

    def amend(self, **keys: Any) -> None:
        """Adds what the engine did to the current step: `generated` or `recomputed_from`."""
        self._require_step(", ".join(keys))
        self._steps[-1].update(_as_plain(keys))
        with self._naming_the_file():
            self._write_manifest()

    def tensor(self, name: str, value: Any, /, *, seq: int | None = None) -> None:
        """Adds a NumPy, torch or MLX tensor to the current step, in its own type. It is copied at once.

        It belongs to the step's sequence unless `seq` is given, which a batch needs. Reports show the
        file and line of this call.
        """
        dtype, array = float_bits(name, value)
        self.bits(name, dtype, array.shape, array.astype(array.dtype.newbyteorder("<")).tobytes(), seq=seq)

    def bits(
        self,
        name: str,
        dtype: str,
        shape: Iterable[int],
        data: bytes | memoryview,
        *,
        seq: int | None = None,
        place: tuple[str, int] | None = None,
    ) -> None:
        """Adds a tensor that is given as little-endian bytes of bfloat16, float16, float32 or float64.

        `place` is the file and line that reports show for it; by default, those of this call.
        """
        self._require_step(name)
        if dtype not in _TYPES:
            raise InputError(f"{self.folder}: {name} is of {dtype}; expected one of {', '.join(_TYPES)}")
        sizes = [int(size) for size in shape]
        given, due = memoryview(data).nbytes, math.prod(sizes) * int(dtype[-2:]) // 8
        if given != due:
            raise InputError(f"{self.folder}: {name} has {given} bytes, where {sizes} of {dtype} takes {due}")
        step = self._steps[-1]
        is_own = seq is None or ("batch" not in step and seq == step.get("seq", 0))
        key = name if is_own else f"seq.{seq}.{name}"
        if key in self._header:
            raise InputError(f"{self.folder}: {key} is written twice in step {len(self._steps) - 1}")
        with self._naming_the_file():
            if self._values is None:
                self._values = tempfile.TemporaryFile(dir=self.folder, prefix=".")  # noqa: SIM115
            start = self._values.tell()
            self._values.write(data)
        offsets = [start, self._values.tell()]
        self._header[key] = {"dtype": _TYPES[dtype], "shape": sizes, "data_offsets": offsets}
        file, line = place or tap_place()
        if file:
            self._header[key]["tapped_at"] = f"{file}:{line}"

    def close(self, *, finished: bool = True) -> None:
        """Writes the last step. Unless `finished`, the dump says that more steps were to come."""
        if self._is_open:
            self._is_open = False
            with self._naming_the_file():
                self._write_tensors()
                self._write_manifest(finished)

    def __enter__(self) -> "DumpWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(finished=kind is None)

    def _require_open(self) -> None:
        if not self._is_open:
            raise InputError(f"{self.folder}: the dump is closed")

    def _require_step(self, what: str) -> None:
        self._require_open()
        if not self._steps:
            raise InputError(f"{self.folder}: {what}: no step has been started")

    def _old_steps(self) -> list[Path]:
        """The files of an earlier dump. Raises InputError if any file would be mistaken for one of them."""
        manifest = self.folder / "manifest.json"
        was_dump = os.path.lexists(manifest)
        if was_dump:
            with manifest.open("rb") as file:
                if b'"firstdiff-dump/' not in file.read(4096):
                    raise InputError(f"{manifest}: not the manifest of a dump; choose another folder")
        steps = sorted(path for path in self.folder.iterdir() if _STEP.fullmatch(path.name))
        for path in steps:
            if not was_dump or path.suffix != ".safetensors" or path.is_dir():
                raise InputError(
                    f"{path}: this would be taken for a step; remove it, or choose another folder"
                )
        return steps

    def _write_mapping(self, mapping: dict[str, Any]) -> None:
        path = self.folder / "mapping.json"
        if not os.path.lexists(path):
            with self._replacing(path.name) as file:
                file.write(json.dumps(mapping, indent=1).encode() + b"\n")
            return
        with contextlib.suppress(ValueError):
            if json.loads(path.read_bytes()) == mapping:
                return
        raise InputError(f"{path}: it is another mapping; remove it, or choose another folder")

    def _write_manifest(self, finished: bool = False) -> None:
        fields = json.dumps(self._fields | ({} if finished else {"unfinished": True}))
        steps = ",".join(f"\n  {json.dumps(step)}" for step in self._steps)
        with self._replacing("manifest.json") as file:
            file.write(f'{fields[:-1]},\n "steps": [{steps}]}}\n'.encode())

    def _write_tensors(self) -> None:
        if self._values is None:
            return
        values, header = self._values, json.dumps(self._header).encode()
        self._values, self._header = None, {}
        header += b" " * (-len(header) % 8)
        with values, self._replacing(f"{len(self._steps) - 1}.safetensors") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            values.seek(0)
            shutil.copyfileobj(values, file)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[IO[bytes]]:
        """A file is written under a hidden name and then renamed, so no reader sees half of it."""
        staged = self.folder / f".staged-{uuid.uuid4().hex}"
        try:
            with staged.open("xb") as file:
                yield file
            staged.replace(self.folder / name)
        finally:
            staged.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        """After a failure to write, the dump is closed as it is, so that it can never count as whole."""
        try:
            yield
        except OSError as error:
            self._is_open = False
            raise InputError(f"{error.filename or self.folder}: {error.strerror or error}") from error
