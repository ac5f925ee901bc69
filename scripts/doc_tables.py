"""Writes the tables of docs/stages.md and docs/faults.md from what the program lists.

usage: python3 scripts/doc_tables.py [--check] [PROGRAM]
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
List = Callable[..., list[dict[str, Any]]]

# Each section has the stages of one layer that the earlier sections lack, or have with another meaning.
SECTIONS = [
    ("A plain llama", "llama:plain", 1),
    ("Attention with norms and a gate", "afmoe", 0),
    ("Latent attention", "deepseek_v3", 0),
    ("Gated delta net", "qwen3_5", 2),
    ("Kimi's delta net", "kimi_linear", 0),
    ("Mamba-2", "granitemoehybrid", 1),
    ("Mamba", "jamba", 0),
    ("Short convolution", "lfm2", 1),
    ("RWKV6", "rwkv6qwen2", 1),
    ("RWKV-7", "rwkv7", 1),
    ("Experts", "qwen3_5_moe", 3),
    ("Experts with a selection bias", "glm4_moe", 3),
    ("Experts in a latent space", "nemotron_h:latent", None),
    ("Two mixers side by side", "falcon_h1", 1),
    ("Gemma 4", "gemma4", 1),
    ("Gemma 4 with experts", "gemma4:experts", 1),
]
# The same in nearly every layer, but for the kind of norm and a multiplier.
COMMON = {"embed", "input", "mixer_norm", "mixer_out", "mixer_residual", "mlp_norm", "mlp_out", "output"}
COMMON |= {"final_norm", "logits"}


def stages(listing: List) -> str:
    text = ""
    named: set[str] = set()
    formulas: set[tuple[str, str]] = set()
    for title, preset, layer in SECTIONS:
        rows = []
        for item in listing("stages", "--model", f"tiny:{preset}"):
            place, _, stage = item["name"].rpartition(".")
            formula = item["formula"]
            kind = (stage, re.sub(r"[\d.]+(e-\d+)?", "N", formula))
            is_new = stage not in named or (stage not in COMMON and kind not in formulas)
            if not is_new or (place and layer is not None and place != f"layers.{layer}"):
                continue
            named.add(stage)
            formulas.add(kind)
            axes, shape = re.findall(r"\[(.*?)\]", item["summary"])[:2]
            name = f"**`{stage}`**" if item["summary"].startswith("state") else f"`{stage}`"
            rows.append(f"| {name} | {axes} | {shape} | {formula} |")
        where = "" if layer is None else f", layer {layer}"
        head = ["| Stage | Axes | Shape | Formula |", "|---|---|---|---|"]
        text += "\n".join([f"### {title}", "", f"From `tiny:{preset}`{where}.", "", *head, *rows, "", ""])
    if lacking := {item["name"] for item in listing("stages")} - named:
        raise SystemExit(f"scripts/doc_tables.py: no section has {', '.join(sorted(lacking))}")
    return text


def faults(listing: List) -> str:
    rows = ["| Fault | Mechanism | Model, scenario | First shows | Cause |", "|---|---|---|---|---|"]
    for fault in listing("faults"):
        summary = fault["summary"].replace("|", "\\|").replace("*", "\\*")
        place = f"step {fault['step']}" + (f", `{fault['tensor']}`" if fault["tensor"] else "")
        case = f"`{fault['model'].removeprefix('tiny:')}`, `{fault['scenario']}`"
        rows.append(f"| `{fault['name']}` | {summary} | {case} | {place} | `{fault['cause']}` |")
    return "\n".join(rows) + "\n\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if a table is out of date"
    )
    parser.add_argument("program", nargs="?", default=ROOT / "build/bin/firstdiff")
    arguments = parser.parse_args()

    def listing(what: str, *options: str) -> list[dict[str, Any]]:
        return list(
            json.loads(subprocess.check_output([arguments.program, "list", what, *options, "--json"]))[what]
        )

    start, end = "<!-- scripts/doc_tables.py writes from here -->\n\n", "<!-- to here -->"
    for page, table in ((ROOT / "docs/stages.md", stages), (ROOT / "docs/faults.md", faults)):
        old = page.read_text(encoding="utf-8")
        new = old[: old.index(start)] + start + table(listing) + old[old.index(end) :]
        if new != old and arguments.check:
            print(f"{page} is out of date; run scripts/doc_tables.py", file=sys.stderr)
            return 1
        if new != old:
            page.write_text(new, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
