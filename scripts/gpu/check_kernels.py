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
    "evict-first loads": r"\bLDG\.E\.EF\.128\.CONSTANT",
    "L2 prefetch": r"\bUBLKPF\.L2",
}
TENSOR_CORES = {"cp.async", "ldmatrix", "mma"}
WIDE = {"128-bit loads"}
STREAMING = WIDE | {"evict-first loads", "L2 prefetch"}
ONLY_ON_SM_90 = {"L2 prefetch"}
WANTED = {
    "attend_tiles": TENSOR_CORES,
    "attend_step": TENSOR_CORES | WIDE,
    "prepare_delta_chunks": TENSOR_CORES,
    "carry_state": TENSOR_CORES,
    "prepare_mamba2_chunks": TENSOR_CORES,
    "prepare_rwkv6_chunks": WIDE,
    "prepare_rwkv7_chunks": WIDE,
    "mamba2_step": WIDE,
    "rwkv7_step": WIDE,
    "delta_step": WIDE,
    "rwkv6_step": WIDE,
    "matvec": STREAMING,
    "few_rows": STREAMING,
    "tiled_products": TENSOR_CORES,
    "gather": WIDE,
    "rms_norm": WIDE,
    "swiglu": WIDE,
    "conv": WIDE,
    "rope_and_cache": WIDE,
    "blend": WIDE,
    "finish_products": WIDE,
    "argmax": WIDE,
}
# sincosf keeps a table of so many bytes on the stack for very large angles. Any other stack is a spill.
MAY_HAVE_STACK = {"rope_and_cache": 32, "attend_step": 32}

# The most instructions a weight in the loops of the matrix-vector product that multiply codes, on sm_90. Each
# loop has a mark, whose number is its type's place here and in kernels/row_sums.cuh. A round of one takes a
# chunk of 32 weights from each of 4 rows.
MOST_A_WEIGHT = {
    "Q4_0": 3.0,
    "Q4_1": 3.1,
    "Q5_0": 3.9,
    "Q5_1": 4.0,
    "Q8_0": 3.6,
    "Q2_K": 4.2,
    "Q3_K": 4.4,
    "Q4_K": 3.5,
    "Q5_K": 4.9,
    "Q6_K": 4.9,
    "IQ4_NL": 5.9,
    "IQ4_XS": 6.1,
    "MXFP4": 6.1,
}
ROUND_WEIGHTS = 128
PRODUCT = ("sm_90", "matvec<8>")

# From sm_90, a kernel may start while the one before it still runs, and griddepcontrol.wait (ACQBULK in the
# machine code) waits for that one's results. Until then a thread must not write to global memory, end, or
# read anything but weights, which it reads with __ldg (LDG.CONSTANT). A computed jump cannot be followed.
WAIT = "ACQBULK"
NEEDS_THE_WAIT = r"(STG?|ATOMG?|REDG?|LD|LDGSTS|LDG(?!\S*\.CONSTANT)|UBLKCP|EXIT|BRXU?|JMXU?)\b"
# These read their slot early with __ldcg, and attention its position too, but only to aim a prefetch.
PEEK = "LDG.E.STRONG.GPU"
MAY_PEEK = {"delta_step": 1, "mamba2_step": 1, "rwkv6_step": 1, "rwkv7_step": 1, "attend_step": 2}


@dataclass
class Kernel:
    registers: int
    stack: int
    code: str = ""


@dataclass
class Launch:
    threads: int
    shared: int
    overlapped: bool = False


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
        threads, shared, overlapped, name = line.split("\t")
        most = launches.setdefault(short_name(name), Launch(0, 0))
        most.threads, most.shared = max(most.threads, int(threads)), max(most.shared, int(shared))
        most.overlapped |= overlapped == "1"
    return launches


def instructions(kernel: Kernel) -> list[str]:
    return [kind for kind, pattern in INSTRUCTIONS.items() if re.search(pattern, kernel.code)]


def read_lines(code: str) -> list[tuple[str, str, str, str]]:
    """The address, guard, operation and operands of each instruction."""
    return re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?\w+)\s+)?([\w.]+)\s*([^;]*);", code)


def loop_costs(code: str) -> dict[str, float]:
    """By type, all the instructions of the smallest loop round its mark, for each weight."""
    lines = read_lines(code)
    index_of = {int(address, 16): i for i, (address, *_) in enumerate(lines)}
    jumps = [
        (index_of[int(to.split()[-1], 16)], i) for i, (*_, op, to) in enumerate(lines) if op[:3] == "BRA"
    ]
    loops = sorted((range(first, last + 1) for first, last in jumps if first <= last), key=len)

    def products(loop: range) -> int:
        return sum(lines[i][2] in ("FFMA", "FMUL") for i in loop)  # FFMA.FTZ would lose the codes

    costs = {}
    for i, (*_, operation, operands) in enumerate(lines):
        if operation != "PMTRIG" or not (loop := next((each for each in loops if i in each), None)):
            continue
        # A type that needs many registers takes its rows two at a time, in an inner loop.
        inner = [each for each in loops if i < each.start and each.stop < loop.stop]
        again = next((each for each in inner if products(each) >= ROUND_WEIGHTS // 2), range(0))
        if products(loop) + products(again) >= ROUND_WEIGHTS:
            name = list(MOST_A_WEIGHT)[int(operands, 16).bit_length() - 1]
            costs[name] = (len(loop) + len(again)) / ROUND_WEIGHTS
    return costs


def loop_faults(costs: dict[str, float]) -> list[str]:
    found = [f"the product has no whole loop for {name}" for name in MOST_A_WEIGHT if name not in costs]
    return found + [
        f"the loop of {name} takes {cost:.2f} instructions a weight, which is above {MOST_A_WEIGHT[name]}"
        for name, cost in costs.items()
        if cost > MOST_A_WEIGHT[name]
    ]


def before_the_wait(code: str) -> dict[int, str]:
    """By address, the operation of each instruction that a thread can reach without having waited."""
    lines = read_lines(code)
    index_of = {int(address, 16): i for i, (address, *_) in enumerate(lines)}
    reached = {}
    # A wait may have a guard, such as @P0. A thread that passes it by skips every instruction with that
    # guard, until one of them can have changed the predicate. So a path is a line and its false guard.
    paths, seen = [(0, "")], set()
    while paths:
        if (path := paths.pop()) in seen or path[0] == len(lines):
            continue
        seen.add(path)
        i, false_guard = path
        address, guard, operation, operands = lines[i]
        if guard and (guard == false_guard or operation == WAIT):
            paths.append((i + 1, guard))
        elif operation != WAIT:
            reached[int(address, 16)] = operation
            if re.search(rf"\b({false_guard.lstrip('!')}|PR)\b", operands):
                false_guard = ""
            kind = operation.partition(".")[0]
            if kind in ("BRA", "CALL"):
                paths.append((index_of[int(operands.split()[-1], 16)], false_guard))
            if guard or not (kind in ("EXIT", "RET") or (kind == "BRA" and "," not in operands)):
                paths.append((i + 1, false_guard))
    return reached


def wait_faults(name: str, kernel: Kernel, overlapped: bool) -> list[str]:
    if WAIT not in kernel.code:
        return [f"{name} is launched overlapped, but has no griddepcontrol.wait"] if overlapped else []
    early = sorted(before_the_wait(kernel.code).items())
    early = [(address, operation) for address, operation in early if re.match(NEEDS_THE_WAIT, operation)]
    peeks = [each for each in early if each[1] == PEEK][: MAY_PEEK.get(name.partition("<")[0], 0)]
    early = [each for each in early if each not in peeks]
    return [
        f"{name} can reach {operation} at {address:#x} before griddepcontrol.wait"
        for address, operation in early[:1]
    ]


def faults(kernels: dict[tuple[str, str], Kernel], launches: dict[str, Launch]) -> list[str]:
    launched = {name.partition("<")[0] for name in launches}
    found = [f"no released shape launches {name}" for name in WANTED if name not in launched]
    for (arch, name), kernel in kernels.items():
        if kernel.stack > MAY_HAVE_STACK.get(name.partition("<")[0], 0):
            found.append(f"{name} has {kernel.stack} bytes of stack on {arch}")
        if arch == "sm_90":
            found += wait_faults(name, kernel, name in launches and launches[name].overlapped)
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
            lacking -= set() if arch == "sm_90" else ONLY_ON_SM_90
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
    costs = loop_costs(kernels[PRODUCT].code) if PRODUCT in kernels else {}
    shown = ", ".join(f"{name} {costs[name]:.2f}" for name in MOST_A_WEIGHT if name in costs)
    print(f"Instructions a weight on sm_90: {shown}")
    found = faults(kernels, launches) + loop_faults(costs)
    sound = "Every launch fits, no kernel spills, no loop is too long, and each overlapped kernel waits."
    print("\n".join(f"FAILED: {fault}" for fault in found) or sound)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
