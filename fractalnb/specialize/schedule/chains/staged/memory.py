"""Where the staged values of a chain lie in shared memory, and how many blocks then fit on a processor."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from fractalnb.ir.chain import SIDE, Chain, ChainShape, Fetched, Held, Placement, Product, Staged, Step
from fractalnb.ir.tile import WARP_GROUP
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.schedule.chains.staged.order import last_uses, registers, round_of

ALIGNMENT = 1024  # of the swizzle
_PADDING = 8  # words after a row of float32, so that the rows that a warp reads together lie in different banks
_MOST_RESIDENT = 4
_REGISTERS = 65536
_OTHER_REGISTERS = 88  # for addresses, and for what a step needs while it runs


def pitch_of(staged: Staged) -> int:
    """The words from one row of float32 to the next."""
    return staged.width + _PADDING * (len(staged.axes) > 1)


def size_of(staged: Staged) -> int:
    rows = (staged.axes[0].size or 0) if len(staged.axes) > 1 else 1
    return 2 * rows * staged.width if is_half(staged.body) else 4 * rows * pitch_of(staged)


def total_size(places: dict[Staged, Placement]) -> int:
    return ALIGNMENT + max((each.end for each in places.values()), default=0)


def allocate(chain: Chain, instruction: Literal["mma", "wgmma"], target: Target) -> ChainShape | None:
    """None if they do not fit. What room is left gives second slots to the values that a round needs longest."""
    last = last_uses(chain)
    doubled: list[Fetched] = []
    places = _first_fit(chain, last, doubled)
    if (size := total_size(places)) > target.shared_bytes:
        return None
    by_registers = _REGISTERS // (WARP_GROUP * min(_most_held(chain, last) + _OTHER_REGISTERS, 256))
    resident = max(min(target.shared_per_processor // (size + 1024), by_registers, _MOST_RESIDENT), 1)
    # A loop hides its own latencies, and is as slow as its longest list, so its blocks are few and roomy.
    changing = [each for each in chain.fetched if each.inside]
    resident = min(resident, 2) if changing else resident
    budget = target.shared_for_each(resident)
    for fetched in sorted(changing, key=lambda each: (len(each.axes), -last[each])):
        if total_size(tried := _first_fit(chain, last, [*doubled, fetched])) <= budget:
            doubled, places = [*doubled, fetched], tried
    return ChainShape(instruction, resident=resident, places=places)


def _first_fit(chain: Chain, last: dict[Step, int], doubled: list[Fetched]) -> dict[Staged, Placement]:
    lives = {each: (-1, round_of(chain).stop if each.inside else last[each]) for each in chain.fetched}
    spans: dict[Staged, tuple[int, int]] = dict(sorted(lives.items(), key=lambda item: -size_of(item[0])))
    spans |= {step: (place, last[step]) for place, step in enumerate(chain.steps) if isinstance(step, Staged)}
    places: dict[Staged, Placement] = {}
    for staged, (first, final) in spans.items():
        unit = ALIGNMENT if is_half(staged.body) else 16
        own = Placement(0, -(-size_of(staged) // unit) * unit, 1 + (staged in doubled))
        others = [places[each] for each in places if spans[each][0] <= final and first <= spans[each][1]]
        for other in sorted(others, key=lambda each: each.offset):
            if own.end > other.offset:
                own = replace(own, offset=max(own.offset, -(-other.end // unit) * unit))
        places[staged] = own
    return places


def _most_held(chain: Chain, last: dict[Step, int]) -> int:
    """The registers that a thread needs for matrices at the busiest step."""
    born = {step: at for at, step in enumerate(chain.steps) if isinstance(step, Held)}
    born |= dict.fromkeys(chain.states, round_of(chain).start)

    def live(place: int, step: Step) -> int:
        extra = SIDE // 4 * isinstance(step, Product)
        return extra + sum(registers(each) for each, at in born.items() if at <= place < last.get(each, at))

    return max((live(place, step) for place, step in enumerate(chain.steps)), default=0)
