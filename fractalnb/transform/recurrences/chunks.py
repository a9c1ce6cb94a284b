"""The chunked form of a linear recurrence. Put the unrolled state into each read of a chunk that starts from `S`:

    pair(x, k)[t, s] = the sum of x[t] * G(s, t] * k[s], where token t sees what token s wrote
    U  = inverse(I - pair(p, k)) @ (V + (p * G(0, t]) @ S)
    O  = (q * G(0, t]) @ S + pair(q, k) @ U
    S' = G(0, C] * S + (k * G(s, C]).T @ U

The pairs need no state, so all chunks *prepare* them at once. Then a scan *advances* the state. The columns of the
state are independent, so that scan holds it transposed, 64 columns to a task, where it is always a left operand.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

from fractalnb.data.dtypes import BOOL
from fractalnb.ir.program import Type
from fractalnb.lang import access, parallel, reductions
from fractalnb.lang.elementwise import pointwise
from fractalnb.lang.promotion import convert
from fractalnb.lang.shapes import permute, reshape, zeros
from fractalnb.lang.values import apply
from fractalnb.transform.recurrences.coefficients import Read, Recurrence, Side, Write
from fractalnb.transform.recurrences.decays import ScalarDecay, Tokens, VectorDecay, replaced
from fractalnb.transform.recurrences.tiles import (
    SIDE,
    from_blocks,
    indices,
    map_tiles,
    scan_tiles,
    side_by_side,
    to_blocks,
)

Tiles = dict[str, Any]


def run_in_chunks(found: Recurrence, lists: Tiles, initial: Any, reverse: bool) -> tuple[Any, list[Any]]:
    """From a list for each coefficient and a state `[head, column, row]`, the last state and a list for each read."""
    like, size = next(iter(lists.values())), SIDE // found.slots
    # Rows that decay apart are prepared in parts too, so that their gradients fit in registers.
    parts = {side: _parts(size) for side, size in found.sizes.items() if side == "column" or side in found.decays}

    def blocks(name: str) -> Any:
        xs, (count, fill) = lists[name], (parts.get(found.coefficients[name].side), found.coefficients[name].fill)
        if count:
            xs = parallel.map(lambda x: permute(reshape(x, (*x.shape[:2], count, -1)), (0, 2, 1, 3)), xs)
        tiles = to_blocks(xs, 2 if count else 1, size, reverse, fill)
        return parallel.forall(lambda x: reshape(x, (SIDE, *x.shape[2:])), tiles)

    def run_head(head: Any, own: Tiles) -> Any:
        """`head` is its first state, in parts of the columns. A loop's axis is named after such a parameter."""
        chunks = {name: own[name] for name in found.on("neither")}
        rows = {name: own[name] for name in found.on("row")}
        chunks |= _decayed_rows(found, rows) if "row" in found.decays else rows
        prepared = map_tiles(lambda x: _Preparation(found, x).results(), chunks, found.precision)

        def run_part(part: Any, *columns: Any) -> Any:
            tiles = prepared | dict(zip(found.on("column"), columns, strict=True))
            return scan_tiles(lambda s, x: _Advance(found, s, x).results(), tiles, part, found.precision)

        last, outputs = parallel.map(run_part, access.unstack(head), *(own[name] for name in found.on("column")))
        return access.stack(last), outputs

    starts = access.unstack(reshape(initial, (initial.shape[0], parts["column"], -1, initial.shape[2])))
    lasts, outputs = parallel.map(run_head, starts, {name: blocks(name) for name in found.coefficients})

    def tokens(tiles: Any) -> Any:
        firsts = parallel.forall(lambda x: reshape(x, (size, found.slots, -1))[:, 0], tiles)
        return parallel.map(lambda x: reshape(x, (x.shape[0], -1)), from_blocks(firsts, like, reverse))

    return reshape(access.stack(lasts), initial.shape), [tokens(each) for each in outputs]


def _parts(size: int) -> int:
    return size // SIDE if size % SIDE == 0 else 1


def _decay(found: Recurrence, side: Side, x: Tiles, tokens: Tokens) -> Any:
    if (names := found.decays.get(side)) is None:
        return None
    parts = x.get(names.logarithm or ""), x.get(names.factor or ""), names.signed, tokens, found.precision
    return ScalarDecay(*parts) if side == "neither" else VectorDecay(*parts, transposed=side == "column")


def _pair_name(read: Read, write: Write) -> str:
    return f"{read.name}_{write.name}"


def _decayed_rows(found: Recurrence, rows: Tiles) -> Tiles:
    """Where the rows decay apart: the pairs of each part, and the vectors times their decays to the chunk's ends."""
    precision = found.precision

    def scale(x: Tiles) -> Tiles:
        tokens = Tokens(found.slots)
        decay = _decay(found, "row", x, tokens)
        keys = {write: precision.widen(x[write.key]) for write in found.writes}
        pairs = list(itertools.product(found.all_reads, found.writes))

        def level(mask: Any, factor: Any) -> list[Any]:
            early = {write: precision.narrow(keys[write] * factor(True)) for write in found.writes}
            late = {read: precision.widen(x[read.vector]) * factor(read.is_decayed) for read in found.all_reads}
            return [pointwise("where", mask, precision.product(late[a], early[b], True), 0) for a, b in pairs]

        results, spoiled = {}, reductions.sum(decay.spoiled(zeros(keys[found.writes[0]].shape, precision.wide)), 1)
        for (read, write), pair in zip(pairs, decay.sum_over_levels(level), strict=True):
            if read.is_new:
                own = precision.product(x[read.vector], x[write.key], True)
                pair += pointwise("where", tokens.down == tokens.across, own, 0)
            results[_pair_name(read, write)] = precision.narrow(pair + spoiled[None, :])
        since, until = functools.cache(decay.since), decay.until()
        results |= {write.name: precision.narrow(decay.spoiled(keys[write] * until)) for write in found.writes}
        for read in found.all_reads:
            results[read.name] = precision.narrow(precision.widen(x[read.vector]) * since(read.is_decayed))
        return results | {"row_decay": decay.whole()}

    parts = parallel.map(lambda own: map_tiles(scale, own, precision), rows)
    pairs = {_pair_name(read, write) for read in found.all_reads for write in found.writes}
    return {name: (access.transpose if name in pairs else side_by_side)(each) for name, each in parts.items()}


def _operand(found: Recurrence, each: Read | Write) -> str:
    """The name of the vectors that meet the state."""
    if "row" in found.decays or (isinstance(each, Write) and found.resets):
        return each.name
    return each.vector if isinstance(each, Read) else each.key


class _Preparation:
    """All that a chunk needs and that follows from no state."""

    def __init__(self, found: Recurrence, x: Tiles) -> None:
        self._found, self._precision, self._x, self._tokens = found, found.precision, x, Tokens(found.slots)
        self._decay = _decay(found, "neither", x, self._tokens)
        self._between = functools.cache(lambda inclusive: self._decay.between(inclusive))
        self._resets = functools.cache(self._count_resets)

    def _count_resets(self, inclusive: bool) -> Any:
        own = pointwise("where", self._tokens.up_to(inclusive), self._x[self._found.resets or ""][None, :], 0)
        return reductions.sum(own, 1)

    def results(self) -> Tiles:
        found, x, decay = self._found, self._x, self._decay
        results = {"row_decay": x["row_decay"]} if "row" in found.decays else {}
        for read in found.all_reads:
            factors = [self._scale(read)] if read.scale else []
            factors += [decay.since(read.is_decayed)] if decay else []
            results[_operand(found, read)] = x[_operand(found, read)]
            if factors:
                results[f"{read.name}_factor"] = functools.reduce(operator.mul, factors)
            if read.divides:
                results[f"{read.name}_unsound"] = self._precision.widen(self._is_unsound(read))
            if found.resets:
                results[f"{read.name}_resets"] = self._resets(read.is_reset)
        if decay:
            results |= {"until": decay.until(), "decay": decay.whole(self._columns)}
        if found.resets:
            results["resets"] = self._resets(True)
        for write in found.writes:
            results |= self._write(write)
        return results

    def _is_unsound(self, read: Read) -> Any:
        return ~(abs(self._x[read.scale or ""]) < math.inf)

    def _scale(self, read: Read) -> Any:
        """A division by zero is put back into its own result alone, so that it spoils no gradient."""
        scale = self._x[read.scale or ""]
        return replaced(self._is_unsound(read), 0.0, scale) if read.divides else scale

    @property
    def _columns(self) -> int:
        return self._found.sizes["column"] // _parts(self._found.sizes["column"])

    def _write(self, write: Write) -> Tiles:
        found, precision, x = self._found, self._precision, self._x
        key = x[write.name if "row" in found.decays else write.key]
        if found.resets:
            key = pointwise("where", (self._resets(True) == reductions.sum(x[found.resets]))[:, None], key, 0)
        pairs = {_pair_name(read, write): self._pair(read, write) for read in found.all_reads}
        results = {_operand(found, write): key} | {name: precision.narrow(pair) for name, pair in pairs.items()}
        scale = x[write.scale] if write.scale else zeros(SIDE, precision.wide) + 1
        if self._decay:
            scale = self._decay.spoiled(scale)
        if write.feedback:
            # A token that reads back a NaN gets it by way of its scale, so that the inverse stays finite.
            lower = pairs[_pair_name(write.feedback, write)]
            unsound = ~(abs(lower) < math.inf)
            scale = replaced(reductions.max(precision.widen(unsound), 1) > 0, math.nan, scale)
            results["inverse"] = precision.narrow(_inverse(replaced(unsound, 0.0, lower)))
        return results | ({f"{write.name}_scale": scale} if write.scale or self._decay or write.feedback else {})

    def _pair(self, read: Read, write: Write) -> Any:
        found, precision, x = self._found, self._precision, self._x
        if "row" in found.decays:
            pair = reductions.sum(parallel.map(precision.widen, x[_pair_name(read, write)]))
        else:
            pair = precision.product(x[read.vector], x[write.key], True)
        if self._decay:
            pair = pair * self._between(read.is_decayed)
        if read.scale:
            pair = pair * self._scale(read)[:, None]
        seen = self._tokens.up_to(read.is_new)
        if found.resets:
            seen &= self._resets(read.is_reset)[:, None] == self._resets(True)[None, :]
        return pointwise("where", seen, pair, 0)


def _inverse(lower: Any) -> Any:
    """That of `I - lower`, by doubling its diagonal blocks. A power series would cancel ruinously."""
    down, across, fixed = indices(SIDE)[:, None], indices(SIDE)[None, :], access.stop_gradient(lower)
    inverse = convert(down == across, lower.dtype)
    for level in range(SIDE.bit_length() - 1):
        joining = pointwise("where", down // 2**level ^ across // 2**level == 1, fixed, 0)
        inverse = inverse + (inverse @ joining @ inverse if level else joining)
    return apply("inverted", [inverse, lower], lower.type)


class _Advance:
    """One chunk, for some columns of the state. Every tile here has a row for each of those.

    A product would spread a NaN to the earlier tokens, as zero times NaN. So what is not finite is taken out of the
    values, and put back into just the reads that would have met it.
    """

    def __init__(self, found: Recurrence, state: Any, x: Tiles) -> None:
        self._found, self._precision, self._x, self._tokens = found, found.precision, x, Tokens(found.slots)
        self._decay, self._state, self._operand = _decay(found, "column", x, self._tokens), state, state
        if found.precision.operand != state.dtype:
            self._operand = apply("astype", [state], Type(found.precision.operand, state.shape), kept=True)
            self._state = apply("approximated", [state, self._operand], state.type)
        self._values: dict[Write, Any] = {}
        self._unsound: list[Any] = []
        self._first_unsound = functools.cache(self._find_first_unsound)

    def results(self) -> tuple[Any, list[Any]]:
        found, precision, x = self._found, self._precision, self._x
        for write in found.writes:
            self._values[write] = self._written(write)
        reads = [self._result(each) for each in found.reads]
        state = self._state
        for name, axes in ("decay", (-1, 1)), ("row_decay", (1, -1)):
            state = state * reshape(x[name], axes) if name in x else state
        state = state * self._decay.whole()[:, None] if self._decay else state
        if found.resets:
            state = pointwise("where", reductions.max(x["resets"]) == 0, state, 0)
        state = state + replaced(self._stays_spoiled(), math.nan, zeros(state.shape[0], state.dtype))[:, None]
        for write, values in self._values.items():
            values = values * x["until"][None, :] if "until" in x else values
            values = values * self._decay.until() if self._decay else values
            state = state + precision.product(values, x[_operand(found, write)])
        return state, [permute(each) for each in reads]

    def _result(self, read: Read) -> Any:
        spoiled = self._spoiled(read)
        if read.divides:
            spoiled |= (self._x[f"{read.name}_unsound"] > 0)[None, :]
        return convert(replaced(spoiled, math.nan, self._read(read)), read.dtype)

    def _written(self, write: Write) -> Any:
        precision, x, scale = self._precision, self._x, self._x.get(f"{write.name}_scale")
        values = precision.widen(x[write.value]) if write.value else zeros((SIDE, self._state.shape[0]), precision.wide)
        values = permute(self._decay.spoiled(values) if self._decay else values)
        values = values if scale is None else values * scale[None, :]
        values = values + self._read(write.feedback) if write.feedback else values
        self._unsound.append(~(abs(values) < math.inf))
        values = replaced(self._unsound[-1], 0.0, values)
        if not write.feedback:
            return values
        solution = precision.product(values, x["inverse"], True)
        operands = [solution, values, x[_pair_name(write.feedback, write)], x["inverse"]]
        return apply("solved", operands, solution.type, pieces=(2, 2, 2) if precision.pieces else None)

    def _read(self, read: Read) -> Any:
        precision, x = self._precision, self._x
        total = precision.product(self._operand, x[_operand(self._found, read)], True)
        total = total * x[f"{read.name}_factor"][None, :] if f"{read.name}_factor" in x else total
        total = total * self._decay.since(read.is_decayed) if self._decay else total
        if self._found.resets:
            total = pointwise("where", (x[f"{read.name}_resets"] == 0)[None, :], total, 0)
        for write, values in self._values.items():
            pair = x[_pair_name(read, write)]
            total = total + (self._mixed(read, pair, values) if self._decay else precision.product(values, pair, True))
        return total

    def _mixed(self, read: Read, pair: Any, values: Any) -> Any:
        """Where the columns decay apart, that falls on the values and on the result, a level at a time."""
        precision = self._precision
        own = precision.product(values, pointwise("where", self._tokens.down == self._tokens.across, pair, 0), True)

        def level(mask: Any, factor: Any) -> list[Any]:
            mixed = precision.product(values * factor(True), pointwise("where", mask, pair, 0), True)
            return [mixed * factor(read.is_decayed)]

        return own + self._decay.sum_over_levels(level)[0]

    # Where the values were not finite

    def _find_first_unsound(self) -> Any:
        unsound = functools.reduce(operator.or_, self._unsound)
        return reductions.min(pointwise("where", unsound, self._precision.widen(self._tokens.across), SIDE), 1)

    def _spoiled(self, read: Read) -> Any:
        x, tokens = self._x, self._tokens
        if not self._found.resets:
            first, own = self._first_unsound()[:, None], self._precision.widen(tokens.across)
            return first <= own if read.is_new else first < own
        seen = tokens.up_to(read.is_new) & (x[f"{read.name}_resets"][:, None] == x["resets"][None, :])
        return self._precision.product(functools.reduce(operator.or_, self._unsound), seen, True) > 0

    def _stays_spoiled(self) -> Any:
        if not self._found.resets:
            return self._first_unsound() < SIDE
        last = self._x["resets"] == reductions.max(self._x["resets"])
        unsound = convert(functools.reduce(operator.or_, self._unsound), BOOL) & last[None, :]
        return reductions.max(self._precision.widen(unsound), 1) > 0
