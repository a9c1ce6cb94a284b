"""The instruction sets that kernels can be generated for."""

from __future__ import annotations

from dataclasses import dataclass

from fractalnb.data.errors import DeviceError

_KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one block can have
    shared_per_processor: int  # from sm_80 on, each resident block costs 1 KiB of it beyond its own
    processors: int  # of a typical GPU of this kind, for planning without one
    resident_warps: int  # the most on one processor
    resident_blocks: int
    has_wgmma: bool = False
    has_mma: bool = True  # with `ldmatrix` and `cp.async`
    tf32: bool = False  # the caller lets the tensor cores shorten float32 operands

    def shared_for_each(self, blocks: int) -> int:
        """The most shared memory that a block can have, if that many are to run on one processor."""
        return min(self.shared_per_processor // blocks - _KIB, self.shared_bytes)


# The limits are those of the CUDA programming guide's table of compute capabilities, and of libcu++'s `arch_traits`.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_75", (7, 5), 64 * _KIB, 64 * _KIB, 40, 32, 16, has_mma=False),
        Target("sm_80", (8, 0), 163 * _KIB, 164 * _KIB, 108, 64, 32),
        Target("sm_86", (8, 6), 99 * _KIB, 100 * _KIB, 82, 48, 16),
        Target("sm_87", (8, 7), 163 * _KIB, 164 * _KIB, 16, 48, 16),
        Target("sm_88", (8, 8), 99 * _KIB, 100 * _KIB, 12, 48, 16),
        Target("sm_89", (8, 9), 99 * _KIB, 100 * _KIB, 128, 48, 24),
        Target("sm_90", (9, 0), 227 * _KIB, 228 * _KIB, 132, 64, 32, has_wgmma=True),
        Target("sm_100", (10, 0), 227 * _KIB, 228 * _KIB, 148, 64, 32),
        Target("sm_101", (10, 1), 227 * _KIB, 228 * _KIB, 20, 48, 24),  # what CUDA 12 calls sm_110
        Target("sm_103", (10, 3), 227 * _KIB, 228 * _KIB, 148, 64, 32),
        Target("sm_107", (10, 7), 227 * _KIB, 228 * _KIB, 148, 32, 16),
        Target("sm_110", (11, 0), 227 * _KIB, 228 * _KIB, 20, 48, 24),
        Target("sm_120", (12, 0), 99 * _KIB, 100 * _KIB, 170, 48, 24),
        Target("sm_121", (12, 1), 99 * _KIB, 100 * _KIB, 48, 48, 24),
    )
}


def find_target(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise DeviceError(f"there is no target {name!r}. Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name]


def target_for(capability: tuple[int, int]) -> Target:
    """The target of a GPU. One that is not listed gets the nearest older instruction set that later GPUs keep."""
    usable = [
        target
        for target in TARGETS.values()
        if target.capability == capability or (target.capability < capability and not target.has_wgmma)
    ]
    if not usable:
        major, minor = capability
        raise DeviceError(
            f"this GPU has compute capability {major}.{minor}, but 7.5 is needed. Use the 'cpu' or 'emulator' back end."
        )
    return max(usable, key=lambda target: target.capability)
