"""Finding where compiled kernels use a whole warp while its lanes may be apart.

The compiler sets a convergence barrier with BSSY before a divergent branch, and waits at it with BSYNC. If the BSYNC
comes too late, the lanes that run ahead shuffle without the others, and overwrite the uniform registers that hold the
others' addresses. The source is right then, so its emulation on the CPU passes.
"""

import importlib.metadata
import re
import shutil
import subprocess

WARP_WIDE = "SHFL", "VOTE", "BAR"


def nvdisasm():
    for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvdisasm"):
        return next(wheel.locate_file(file) for file in wheel.files if file.name == "nvdisasm")
    if on_path := shutil.which("nvdisasm"):
        return on_path
    raise RuntimeError("the tests need the wheel nvidia-cuda-nvdisasm, or the CUDA toolkit")


def disassemble(cubin, folder):
    """By kernel: its instructions, and its labels, which end in a colon."""
    (path := folder / "kernels.cubin").write_bytes(cubin)
    listing = subprocess.run([nvdisasm(), "--print-code", path], capture_output=True, text=True, check=True).stdout
    kernels = {}
    for name, body in re.findall(r"^\.text\.(\w+):$(.*?)(?=^//-----|\Z)", listing, re.DOTALL | re.MULTILINE):
        lines = map(str.strip, re.sub(r"/\*.*?\*/", "", body).splitlines())
        kernels[name] = [line.rstrip(" ;") for line in lines if line.endswith((";", ":"))]
    return kernels


def is_uniform(lines, place, register):
    """Whether the lines just before `place` derive it from a vote alone, so that all lanes have one value in it."""
    for earlier in reversed(range(place)):
        if lines[earlier].endswith(":"):
            break
        if register in (registers := re.findall(r"\b[RP]\d+", lines[earlier])):
            opcode = re.split(r"[. ]", lines[earlier])[0]
            if registers[0] != register or opcode not in ("VOTE", "ISETP"):
                break
            return opcode == "VOTE" or all(is_uniform(lines, earlier, source) for source in registers[1:])
    return False


def reached_diverged(lines):
    """The warp-wide instructions to which some path leads from a branch whose barrier is still open."""
    found, seen = set(), set()
    # A place, the barriers that are open there, and for each branch that has parted the lanes those that were open.
    to_visit = [(0, frozenset(), frozenset())]
    while to_visit:
        if (state := to_visit.pop()) in seen:
            continue
        seen.add(state)
        place, barriers, branches = state
        guard, instruction, operands = re.fullmatch(r"(@\S+ +)?(\S+) *(.*)", lines[place]).groups()
        opcode, *modifiers = instruction.split(".")
        if opcode == "BSSY":
            barriers |= {operands.partition(",")[0]}
        elif opcode == "BSYNC":
            barriers -= {operands}
            branches = frozenset(branch for branch in branches if operands not in branch)
        elif opcode == "WARPSYNC" or "DIV" in modifiers:  # BRA.DIV leads a diverged warp to code that waits
            branches = frozenset()
        elif opcode in WARP_WIDE and branches:
            found.add(place)

        is_conditional = bool(guard) or (opcode == "BRA" and "," in operands)
        if opcode == "BRA":
            is_same_for_all = {"DIV", "U"} & set(modifiers) or (guard and is_uniform(lines, place, guard.strip("@! ")))
            if is_conditional and barriers and not is_same_for_all:
                branches |= {barriers}
            to_visit.append((lines.index(re.search(r"`\((.*)\)", operands)[1] + ":"), barriers, branches))
        if is_conditional or opcode not in ("BRA", "EXIT", "RET"):
            to_visit.append((place + 1, barriers, branches))
    return [lines[place] for place in sorted(found)]
