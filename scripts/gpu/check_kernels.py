#!/usr/bin/env python3
"""Checks the machine code of the `cuda` engine without a GPU, for each launch of the released shapes.

It needs a build with FIRSTDIFF_CUDA=ON, and cuobjdump and nvdisasm on the PATH.
"""

import argparse
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The bytes of shared memory that a block may have, and the registers.
SHARED_LIMITS = {"sm_80": 163 << 10, "sm_90": 227 << 10}
BLOCK_REGISTERS = 64 << 10

INSTRUCTIONS = {
    "128-bit loads": r"\bLDG\.E\S*\.128",
    "cp.async": r"\bLDGSTS\S*\.128",
    "ldmatrix": r"\bLDSM\.",
    "mma": r"\bHMMA\.16816\.F32",
}
TENSOR_CORES = {"cp.async", "ldmatrix", "mma"}
WIDE = {"128-bit loads"}
WANTED = {
    "attend_tiles": TENSOR_CORES,
    "attend_step": TENSOR_CORES | WIDE,
    "prepare_delta_chunks": TENSOR_CORES,
    "carry_state": TENSOR_CORES,
    "prepare_rwkv6_chunks": WIDE,
    "delta_step": WIDE,
    "rwkv6_step": WIDE,
    "matvec": WIDE,
    "gather": WIDE,
    "rms_norm": WIDE,
    "swiglu": WIDE,
    "conv": WIDE,
    "rope_and_cache": WIDE,
    "blend": WIDE,
    "finish_products": WIDE,
    "argmax": WIDE,
}
# sincosf keeps a table on the stack for very large angles. Any other kernel's stack is a spill.
MAY_HAVE_STACK = {"rope_and_cache"}


@dataclass
class Kernel:
    registers: int
    stack: int
    code: str = ""


@dataclass
class Launch:
    threads: int
    shared: int


def output(*command: str | Path, given: str | None = None) -> str:
    return subprocess.run(command, input=given, check=True, stdout=subprocess.PIPE, text=True).stdout


def short_name(demangled: str) -> str:
    """`attend_tiles<2, 256>` for the whole signature."""
    name = re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", demangled)
    return name.replace("(DType)", "").partition("(")[0]


def read_kernels(dump: str) -> dict[tuple[str, str], Kernel]:
    """By architecture and name, from cuobjdump's demangled resources and disassembly."""
    kernels = {}
    for arch, section in re.findall(r"^arch = (\w+)$(.*?)(?=^arch = |\Z)", dump, re.M | re.S):
        for name, registers, stack in re.findall(
            r"^ Function (.*):\n\s*REG:(\d+) STACK:(\d+)", section, re.M
        ):
            kernels[arch, short_name(name)] = Kernel(int(registers), int(stack))
        for function in section.split("Function : ")[1:]:
            name, _, code = function.partition("\n")
            kernels[arch, short_name(name)].code = code
    return kernels


def read_launches(listing: str) -> dict[str, Launch]:
    """The most that any launch of each kernel asks for."""
    launches: dict[str, Launch] = {}
    for line in listing.splitlines():
        threads, shared, name = line.split("\t")
        most = launches.setdefault(short_name(name), Launch(0, 0))
        most.threads, most.shared = max(most.threads, int(threads)), max(most.shared, int(shared))
    return launches


def instructions(kernel: Kernel) -> list[str]:
    return [kind for kind, pattern in INSTRUCTIONS.items() if re.search(pattern, kernel.code)]


def faults(kernels: dict[tuple[str, str], Kernel], launches: dict[str, Launch]) -> list[str]:
    launched = {name.partition("<")[0] for name in launches}
    found = [f"no released shape launches {name}" for name in WANTED if name not in launched]
    for (arch, name), kernel in kernels.items():
        if kernel.stack and name.partition("<")[0] not in MAY_HAVE_STACK:
            found.append(f"{name} has {kernel.stack} bytes of stack on {arch}")
    for name, launch in launches.items():
        for arch, shared_limit in SHARED_LIMITS.items():
            if (arch, name) not in kernels:
                found.append(f"{name} is not built for {arch}")
                continue
            kernel = kernels[arch, name]
            if -(-kernel.registers // 8) * 8 * launch.threads > BLOCK_REGISTERS:  # they come in eights
                found.append(f"{name} has too many registers for {launch.threads} threads on {arch}")
            if launch.shared > shared_limit:
                found.append(f"{name} asks for {launch.shared} bytes of shared memory on {arch}")
            lacking = WANTED.get(name.partition("<")[0], set()).difference(instructions(kernel))
            found += [f"{name} has no {kind} on {arch}" for kind in sorted(lacking)]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", nargs="?", type=Path, default=Path("build"))
    build = parser.parse_args().build
    plugin, plans = build / "lib/firstdiff/cuda.so", build / "tests/engine_plans"
    absent = [str(path) for path in (plugin, plans) if not path.exists()]
    absent += [tool for tool in ("cuobjdump", "nvdisasm", "c++filt") if not shutil.which(tool)]
    if absent:
        parser.error(f"not found: {', '.join(absent)}")

    kernels = read_kernels(output("c++filt", given=output("cuobjdump", "-res-usage", "-sass", plugin)))
    launches = read_launches(output(plans, "--launches"))
    print(f"{'kernel':28} threads  shared  registers on {', '.join(SHARED_LIMITS)}  instructions")
    for name, launch in sorted(launches.items()):
        built = [kernels[arch, name] for arch in SHARED_LIMITS if (arch, name) in kernels]
        registers = ", ".join(str(kernel.registers) for kernel in built)
        shown = ", ".join(instructions(built[-1])) if built else ""
        print(f"{name:28} {launch.threads:7} {launch.shared:7}  {registers:25}  {shown}")
    found = faults(kernels, launches)
    print("\n".join(f"FAILED: {fault}" for fault in found) or "Every launch fits, and no kernel spills.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
