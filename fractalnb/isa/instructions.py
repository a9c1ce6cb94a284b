"""The PTX instructions that kernels use. Families that differ in a size are functions that give a record."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal

from fractalnb.isa.targets import TARGETS, Target

TENSOR_MAPS_PARAMETER = "fractalnb_tensor_maps"
TENSOR_MAP_BYTES = 128
# What the tensor cores multiply: its name in PTX, and the depth of one instruction.
OPERAND_TYPES = {"float16": ("f16", 16), "bfloat16": ("bf16", 16), "tf32": ("tf32", 8)}


@dataclass(frozen=True)
class Instruction:
    """One instruction, or a short sequence that acts as one.

    `results` and `operands` have a letter each: h, r and l for registers of 16, 32 and 64 bits, f and d for floats, n
    for an immediate. `text` numbers them from `$0`, results first. An `effect` of "collective" means that the threads
    of a warp must run it together, and one of "wait" that a loop around it gains nothing from being unrolled.
    """

    name: str
    text: str
    results: str = ""
    operands: str = ""
    least: str = "sm_75"
    effect: Literal["none", "memory", "collective", "wait"] = "memory"
    exclusive: bool = False  # later GPUs lack it
    in_place: bool = False  # the results' registers are also read

    def runs_on(self, target: Target) -> bool:
        least = TARGETS[self.least].capability
        return target.capability == least if self.exclusive else target.capability >= least


def _pure(name: str, text: str, results: str, operands: str, least: str = "sm_75") -> Instruction:
    return Instruction(name, text, results, operands, least, "none")


def _hopper(name: str, text: str, operands: str = "", accumulators: int = 0) -> Instruction:
    return Instruction(name, text, "f" * accumulators, operands, "sm_90", "collective", True, accumulators > 0)


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


# Arithmetic

EXP2 = _pure("quick_exp", "ex2.approx.ftz.f32 $0, $1;", "f", "f")
RECIPROCAL = _pure("quick_reciprocal", "rcp.approx.ftz.f32 $0, $1;", "f", "f")
TANH = _pure("quick_tanh", "tanh.approx.f32 $0, $1;", "f", "f")
MAXIMUM = _pure("maximum", "max.NaN.f32 $0, $1, $2;", "f", "ff", "sm_80")
MINIMUM = _pure("minimum", "min.NaN.f32 $0, $1, $2;", "f", "ff", "sm_80")

# Half types travel in 32-bit words, two to a word with the first in the low bits.

WIDEN_FLOAT16 = _pure(
    "widen",
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }",
    "ff",
    "r",
)
FLOAT32_TOWARD_ZERO = _pure("round", "cvt.rz.f32.f64 $0, $1;", "f", "d")
FLOAT16_FROM_FLOAT32 = _pure("round", "cvt.rn.f16.f32 $0, $1;", "h", "f")
FLOAT16_FROM_FLOAT64 = _pure("round", "cvt.rn.f16.f64 $0, $1;", "h", "d")
BFLOAT16_FROM_FLOAT32 = _pure("round", "cvt.rn.bf16.f32 $0, $1;", "h", "f", "sm_80")
ROUND_PAIR = {
    "float16": _pure("round", "cvt.rn.f16x2.f32 $0, $2, $1;", "r", "ff", "sm_80"),
    "bfloat16": _pure("round", "cvt.rn.bf16x2.f32 $0, $2, $1;", "r", "ff", "sm_80"),
}


@functools.cache
def truncate(float_bits: int, integer_bits: int, signed: bool) -> Instruction:
    """A float to an integer of 32 or 64 bits. It saturates, but what NaN gives depends on the types."""
    text = f"cvt.rzi.{'s' if signed else 'u'}{integer_bits}.f{float_bits} $0, $1;"
    return _pure("cast", text, "r" if integer_bits == 32 else "l", "f" if float_bits == 32 else "d")


# Memory


def _access(bits: int, count: int, first: int) -> tuple[str, str, str]:
    """The type suffix, the registers' text and their letters, for `count` words of `bits`."""
    suffix = f".v{count}.b{bits}" if count > 1 else f".u{bits}"
    return suffix, _registers(first, count) if count > 1 else f"${first}", ("l" if bits == 64 else "r") * count


def _predicated(text: str, mask: int, otherwise: str = "") -> str:
    return f"{{ .reg .pred wanted; setp.ne.b32 wanted, ${mask}, 0; {otherwise}@wanted {text} }}"


@functools.cache
def load(space: str, bits: int, count: int, masked: bool) -> Instruction:
    """Takes an address, a constant offset and perhaps a mask. Gives words, which are zero where the mask is."""
    suffix, registers, letters = _access(bits, count, 0)
    text = f"ld.{space}{suffix} {registers}, [${count}+${count + 1}];"
    if masked:
        text = _predicated(text, count + 2, "".join(f"mov.b{max(bits, 32)} ${word}, 0; " for word in range(count)))
    return Instruction("load", text, letters, ("ln" if space == "global" else "rn") + "r" * masked)


@functools.cache
def store(space: str, bits: int, count: int, masked: bool) -> Instruction:
    """Takes an address, a constant offset, the words and perhaps a mask."""
    suffix, registers, letters = _access(bits, count, 2)
    text = f"st.{space}{suffix} [$0+$1], {registers};"
    operands = ("ln" if space == "global" else "rn") + letters + "r" * masked
    return Instruction("store", _predicated(text, count + 2) if masked else text, "", operands)


# Threads and blocks

BARRIER = Instruction("barrier", "bar.sync $0, $1;", "", "rr", effect="collective")
SHUFFLE_XOR = Instruction("shuffle_xor", "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "r", "rr", effect="collective")
SHUFFLE = Instruction("shuffle", "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "r", "rr", effect="collective")
DRAW_TICKET = Instruction("draw_ticket", "atom.relaxed.gpu.global.add.s32 $0, [$1], 1;", "r", "l")
RECORD_MAXIMUM = Instruction("record_maximum", _predicated("red.relaxed.gpu.global.max.s32 [$0], $1;", 2), "", "lrr")
ADD_RELEASE = Instruction("add_release", "red.release.gpu.global.add.s32 [$0], 1;", "", "l")
WAIT_COUNT = Instruction(
    "wait_count",
    "{ .reg .pred early; .reg .s32 seen; setp.gt.s32 early, $1, 0; @!early bra DONE; "
    "AGAIN: ld.acquire.gpu.global.s32 seen, [$0]; setp.lt.s32 early, seen, $1; @early bra AGAIN; DONE: }",
    "",
    "lr",
)
POLL_COUNT = Instruction(
    "poll_count",
    "{ .reg .pred early; .reg .s32 seen, tries; mov.s32 tries, 100; AGAIN: ld.acquire.gpu.global.s32 seen, [$1]; "
    "sub.s32 tries, tries, 1; setp.lt.s32 early, seen, $2; setp.gt.and.s32 early, tries, 0, early; @early bra AGAIN; "
    "mov.s32 $0, seen; }",
    "r",
    "lr",
)

# Asynchronous copies

_SPIN = "{{ .reg .pred over; AGAIN: mbarrier.{}.parity.shared.b64 over, [$0], $1; @!over bra AGAIN; }}"

MBARRIER_INIT = Instruction("mbarrier_init", "mbarrier.init.shared.b64 [$0], $1;", "", "rr", "sm_80")
MBARRIER_ARRIVE = Instruction("mbarrier_arrive", "mbarrier.arrive.shared.b64 _, [$0];", "", "r", "sm_80")
MBARRIER_EXPECT = Instruction("mbarrier_expect", "mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", "", "rr", "sm_90")
MBARRIER_WAIT = Instruction("mbarrier_wait", _SPIN.format("try_wait"), "", "rr", "sm_90", "wait")
MBARRIER_POLL = Instruction("mbarrier_wait", _SPIN.format("test_wait"), "", "rr", "sm_80", "wait")
COPY_ASYNC = Instruction("copy_async", "cp.async.cg.shared.global [$0], [$1], 16, $2;", "", "rlr", "sm_80")
COPY_COMMIT = Instruction("copy_commit", "cp.async.commit_group;", least="sm_80")
COPY_WAIT = Instruction("copy_wait", "cp.async.wait_group $0;", "", "n", "sm_80")
COPY_ARRIVE = Instruction("copy_arrive", "cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", "", "r", "sm_80")
TENSOR_MAP = _pure(
    "tensor_map",
    f"{{ .reg .b64 maps; mov.b64 maps, {TENSOR_MAPS_PARAMETER}; cvta.param.u64 maps, maps; add.s64 $0, maps, $1; }}",
    "l",
    "n",
    "sm_90",
)
TMA_LOAD = Instruction(
    "tma_load",
    "cp.async.bulk.tensor.3d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [$0], [$1, {$3, $4, $5}], [$2];",
    "",
    "rlrrrr",
    "sm_90",
)
PROXY_FENCE = Instruction("proxy_fence", "fence.proxy.async;", least="sm_90")
SHARED_PROXY_FENCE = Instruction("shared_proxy_fence", "fence.proxy.async.shared::cta;", least="sm_90")

# Programmatic dependent launch

AWAIT_EARLIER = Instruction("await_earlier", "griddepcontrol.wait;", least="sm_90")
ADMIT_NEXT = Instruction("admit_next", "griddepcontrol.launch_dependents;", least="sm_90")

# Clusters of two blocks, which reach each other's shared memory

PAIR_BARRIER = _hopper("pair_barrier", "barrier.cluster.arrive; barrier.cluster.wait;")
MBARRIER_ARRIVE_OTHER = Instruction(
    "mbarrier_arrive_other",
    "{ .reg .b32 other; mov.u32 other, %cluster_ctarank; xor.b32 other, other, 1; "
    "mapa.shared::cluster.u32 other, $0, other; mbarrier.arrive.shared::cluster.b64 _, [other]; }",
    "",
    "r",
    "sm_90",
)
TMA_LOAD_BOTH = Instruction(
    "tma_load_both",
    "{ .reg .b16 both; mov.b16 both, 3; cp.async.bulk.tensor.3d.shared::cluster.global.tile"
    ".mbarrier::complete_tx::bytes.multicast::cluster [$0], [$1, {$3, $4, $5}], [$2], both; }",
    "",
    "rlrrrr",
    "sm_90",
    exclusive=True,
)

# Warp groups

WGMMA_COMMIT = _hopper("wgmma_commit", "wgmma.commit_group.sync.aligned;")
WGMMA_WAIT = _hopper("wgmma_wait", "wgmma.wait_group.sync.aligned $0;", "n")
CLAIM_REGISTERS = _hopper("claim_registers", "setmaxnreg.inc.sync.aligned.u32 $0;", "n")
RELEASE_REGISTERS = _hopper("release_registers", "setmaxnreg.dec.sync.aligned.u32 $0;", "n")


def on_accumulators(name: str, columns: int, pending: int = 0) -> Instruction:
    """A fence, commit or wait that names the accumulators, so that the assembler moves no use of them across it."""
    kind = {"wgmma_fence": "fence", "wgmma_close": "commit_group"}.get(name, "wait_group")
    return _hopper(name, f"wgmma.{kind}.sync.aligned{f' {pending}' * (kind == 'wait_group')};", "", columns // 2)


def _joined_descriptor(name: str, first: int) -> str:
    """Declares a descriptor from two operands: its address word, and its layout word.

    Given one as a 64-bit sum in uniform registers, the ptxas of CUDA 13.0 can leave the layout out of that sum.
    """
    return f".reg .b64 {name}; mov.b64 {name}, {{${first}, ${first + 1}}}; "


@functools.cache
def wgmma(columns: int, dtype: str, transposes: int, held: bool = False, first: bool = False) -> Instruction:
    """Adds a product of 64 x `columns`, 32 bytes deep, to the accumulators.

    A is four words if `held`, else a descriptor; then comes that of B. The `first` product of a sum overwrites the
    accumulators, and has its own fence.
    """
    count, (element, depth), words = columns // 2, OPERAND_TYPES[dtype], 4 if held else 2
    left = _registers(count, words) if held else "left"
    descriptors = _joined_descriptor("left", count) * (not held) + _joined_descriptor("right", count + words)
    flags = "" if dtype == "tf32" else f", {transposes >> 1}" * (not held) + f", {transposes & 1}"
    text = (
        f"{{ .reg .pred keep; setp.eq.b32 keep, 0, {int(first)}; {descriptors}{'wgmma.fence.sync.aligned; ' * first}"
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{element}.{element} "
        f"{_registers(0, count)}, {left}, right, keep, 1, 1{flags}; }}"
    )
    return replace(_hopper("wgmma", text, "r" * (words + 2), count), in_place=not first)
