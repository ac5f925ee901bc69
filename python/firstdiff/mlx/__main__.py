"""Runs mlx-lm and writes a dump folder, which `firstdiff check` judges on any machine that has it."""

import argparse
import contextlib
import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from .._bridge import Bridge
from .._dump_scenario import DumpSink, Plan, read_plan
from .._engine import EngineConfig
from .._errors import AdapterError, InputError, describe
from ..dump import DumpWriter

_PROGRAM = "python -m firstdiff.mlx"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(_PROGRAM, description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face or MLX folder")
    parser.add_argument("--out", type=Path, required=True, help="the dump folder")
    steps = parser.add_mutually_exclusive_group(required=True)
    steps.add_argument("--scenario", type=Path, help="a scenario file")
    steps.add_argument("--tokens", help="a prompt, such as 5,9,2")
    parser.add_argument(
        "--decode-last", type=int, default=0, help="how many of the last --tokens to run one at a time"
    )
    parser.add_argument("--precision", choices=["bf16", "f16", "f32"], default="bf16")
    parser.add_argument("--engine-option", action="append", default=[], metavar="KEY=VALUE")
    return parser


def _plan_for(text: str, decode: int, vocabulary: int) -> Plan:
    words = re.findall(r"[^\s,\[\]]+", text)
    if not words or not all(word.isdecimal() for word in words):
        raise InputError(f"--tokens: expected token numbers, such as 5,9,2, not {text!r}")
    if not 0 <= decode < len(words):
        raise InputError(
            f"--decode-last: expected 0 to {len(words) - 1}, which leaves one of the tokens as the prompt"
        )
    tokens, end, plan = [int(word) for word in words], len(words) - decode, Plan(vocabulary)
    try:
        for piece in (tokens[:end], *([token] for token in tokens[end:])):
            plan.add({"op": "eval", "tokens": piece})
    except InputError as error:
        raise InputError(f"--tokens: {error}") from error
    return plan


def _record(arguments: argparse.Namespace) -> int:
    if any("=" not in option for option in arguments.engine_option):
        raise InputError("--engine-option: expected KEY=VALUE")
    if arguments.scenario and arguments.decode_last:
        raise InputError("--decode-last goes with --tokens, not with --scenario")
    try:
        from ._engine import MlxEngine
        from ._model import read_config, text_config
    except ImportError as error:
        raise InputError(f"the mlx engine cannot run here: {error}; install firstdiff[mlx]") from error
    vocabulary = text_config(read_config(arguments.model)).get("vocab_size") or 2**31
    if arguments.scenario:
        plan = read_plan(arguments.scenario, vocabulary)
    else:
        plan = _plan_for(arguments.tokens, arguments.decode_last, vocabulary)
    config = EngineConfig(
        model=arguments.model,
        precision=arguments.precision,
        sequences=max(plan.lengths) + 1,
        context=plan.context,
        taps=True,
        options=dict(option.split("=", 1) for option in arguments.engine_option),
    )
    bridge = Bridge(MlxEngine(config), config)
    plan.require(bridge)
    info = bridge.declared
    with DumpWriter(
        arguments.out,
        precision=info.precision or {},
        engine=info.name,
        device=info.gpu or "CPU",
        conventions=list(info.conventions),
    ) as dump:
        sink = DumpSink(bridge, dump)
        for index, step in enumerate(plan.steps):
            try:
                sink.run(step)
            except (InputError, AdapterError, MemoryError):
                raise
            except Exception as error:
                traceback.print_exc()
                print(
                    f"mlx-lm failed in step {index}: {describe(error)}; {dump.folder} has the steps before it"
                )
                dump.close(finished=False)
                return 1
    return 0


def main(words: Sequence[str] | None = None) -> int:
    """The exit status is 0 for a whole dump, 1 if mlx-lm failed in a step, and 2 for any other failure."""
    arguments = _parser().parse_args(words)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            status = _record(arguments)
        except Exception as error:
            is_worded = isinstance(error, InputError | AdapterError)
            print(f"{_PROGRAM}: {error if is_worded else describe(error)}")
            return 2
        except KeyboardInterrupt:
            return 130
    print(
        "To judge it:",
        shlex.join(["firstdiff", "check", "--model", str(arguments.model), str(arguments.out)]),
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
