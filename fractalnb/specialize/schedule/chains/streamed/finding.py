"""Finding streamed chains. One starts at a product, and takes in its readers while they keep to their own rows."""

from __future__ import annotations

from collections.abc import Iterator

from fractalnb.ir import algebra
from fractalnb.ir.chain import AxisMap, Chain, Store
from fractalnb.ir.expression import Axis, Expression, closure, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.contractions import SMALLEST_SIDE, factors_of
from fractalnb.specialize.analysis.dependence import indices_of, reachable, sources
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.analysis.pairs import crossed_lists
from fractalnb.specialize.analysis.sections import ends_a_pair_loop
from fractalnb.specialize.schedule.chains.stage import StreamedChainStage
from fractalnb.specialize.schedule.chains.streamed.order import arrange_chain, external_reads, saves_memory
from fractalnb.specialize.schedule.chains.streamed.shapes import MOST_PIPELINES, PIECE, choose_shape
from fractalnb.specialize.schedule.chains.streamed.steps import StreamedTranslator
from fractalnb.specialize.schedule.chains.translation import Unchainable, at_the_end, reads_only_the_end
from fractalnb.specialize.schedule.forming import FormedStage, Forming, Unfit
from fractalnb.specialize.schedule.placing import copied_from, finish_in_tiles, inverse_of, shorten_copies

_MOST_EQUATIONS = 48


def form_streamed_chains(forming: Forming) -> None:
    """Keep a product on the chip for the products and reductions that read it. Below, `h` never reaches memory.

    Before:
        h[x_index, column] = tanh(dot(k < 64: xs[x_index, k], w[k, column]))
        result[result_i, column] = dot(k < 64: h[result_i, k], u[k, column])

    After:
        StreamedChainStage(h, result): rows x_index; column column
    """
    nest = forming.nest
    if nest.pair_loops:
        finish_in_tiles(nest, {each for each in nest.definitions if ends_a_pair_loop(nest, each)})
        shorten_copies(forming, lambda each: each.kind == "materialized")
    finder = _Finder(forming)
    candidates = [(seed, axis_map) for seed in nest.definitions for axis_map in _axis_maps(nest, seed)]
    # A loop over a list saves the most, so it has the first pick of the equations.
    for seed, axis_map in sorted(candidates, key=lambda pair: not _over_list(pair[1])):
        if seed not in forming.stage_of:
            finder.attempt(seed, axis_map)
    for definition, reason in finder.refusals.items():
        definition.why_stored = reason
    _require_tiles_on_the_chip(forming, finder.refusals)


def _require_tiles_on_the_chip(forming: Forming, refusals: dict[Definition, str]) -> None:
    """A derived loop over tiles that no chain holds would store every tile, so it must be compiled in another way."""
    nest, unfit = forming.nest, {}
    for each in nest.definitions:
        stage = forming.stage_of.get(each)
        is_dropped = each.rolling_axis is not None or (isinstance(stage, FormedStage) and each in stage.private)
        if is_dropped or all(axis.kind != "leaf" for axis in each.axes):
            continue
        for loop in (nest.pair_loops[axis] for axis in each.axes if axis in nest.pair_loops):
            if loop.attributes["derived"] == "tiles" and loop not in unfit:
                outer = each.axes[:-2]
                reasons = (refusals[x] for x in nest.definitions if x in refusals and x.axes[: len(outer)] == outer)
                reason = next(reasons, "no chain holds it")
                unfit[loop] = f"each tile of this reduction over pairs goes through memory, as {reason}"
    if unfit:
        raise Unfit(unfit)


def _over_list(axis_map: AxisMap) -> bool:
    return axis_map.loop is not None and axis_map.loop.kind != "leaf"


def _sums_of_products(body: Expression) -> list[Expression]:
    sums = (part for part in find("reduce", body) if part.detail[0] == "sum" and factors_of(part.operands[0]))
    return [part for part in sums if part.operands[1].low >= SMALLEST_SIDE]


def _axis_maps(nest: Nest, seed: Definition) -> Iterator[AxisMap]:
    """The ways in which a chain could start at `seed`, best first."""
    derived = next((axis for axis in seed.axes if axis in nest.pair_loops), None)
    if seed.kind == "alarm" or any(axis.capacity is not axis.length for axis in seed.axes if axis is not derived):
        return
    if derived:
        own = [axis for axis in seed.axes if axis is not derived]
        if len(own) > 1 and own[-2].kind == "leaf" and find("dot", seed.body):
            yield AxisMap(tuple(own[:-2]), (), (own[-2],), derived)
        return
    inner = [axis for axis in seed.axes[::-1] if axis.kind != "leaf" and all(axis not in x.outer for x in seed.axes)]

    def cast(shared: set[Axis], column: Axis, loop: Axis | None) -> Iterator[AxisMap]:
        fixed = [axis for axis in seed.axes if axis not in (column, loop)]
        packed = [axis for axis in fixed if axis not in shared]
        rows, lines = (tuple(axis for axis in packed if (axis.kind == "leaf") == leaf) for leaf in (False, True))
        if packed and all(axis.size for axis in lines):
            yield AxisMap(tuple(axis for axis in fixed if axis in shared), rows, lines, loop, loop is column)

    if products := find("dot", seed.body):
        shared = set(closure(axis for each in products for _, right, _ in algebra.pairs(each) for axis in right.axes))
        column = seed.axes[-1]
        loops = sorted((axis for axis in inner if axis in shared), key=lambda axis: axis.kind != "sequential")
        for loop in (*loops[:1], *[column] * ((column.size or 0) > PIECE), None):
            yield from cast(shared, column, loop)
        return
    # Here the elements of a list are the columns.
    for part in _sums_of_products(seed.body)[:1]:
        factors = factors_of(part.operands[0])
        for column in (axis for axis in inner if axis.size is None):
            for left, right in factors, factors[::-1]:
                if column in right.axes and column not in left.axes:
                    yield from cast(set(closure(right.axes)), column, column)


def _product_dtype(seed: Definition) -> Expression:
    """An expression of the dtype that the seed multiplies."""
    return [*find("dot", seed.body), *(factors_of(part.operands[0])[0] for part in _sums_of_products(seed.body))][0]


class _Finder:
    def __init__(self, forming: Forming) -> None:
        self._forming, self._nest, self._reads, self.claimed = forming, forming.nest, forming.reads, forming.stage_of
        self._order = forming.order
        self.refusals: dict[Definition, str] = {}
        self._by_outer_axes: dict[tuple[Axis, ...], list[Definition]] = {}
        for each in self._nest.definitions:
            self._by_outer_axes.setdefault(each.axes[:-1], []).append(each)

    def attempt(self, seed: Definition, axis_map: AxisMap) -> None:
        units, stops = self._grow(seed, axis_map)
        # A product of weights often ends a chain that never had a use. Only one over pairs owes the user a reason.
        over_pairs = _over_list(axis_map) and axis_map.loop in (*(crossed_lists(seed) or ()), *self._nest.pair_loops)
        # Where all of it does not fit a block, stop short of a product.
        multiplies = (place for place, unit in enumerate(units) if any(find("dot", each.body) for each in unit))
        for count in [len(units), *sorted(multiplies, reverse=True)]:
            members = [definition for unit in units[:count] for definition in unit]
            if len(members) < 1 + (not (axis_map.cut and _over_list(axis_map))):
                continue
            try:
                self._claim(seed, axis_map, members, over_pairs)
                break
            except Unchainable as reason:
                if str(reason) and (over_pairs or not _over_list(axis_map)):
                    self.refusals = dict.fromkeys(members if over_pairs else [seed], str(reason)) | self.refusals
        if over_pairs:
            self.refusals = stops | self.refusals

    def _translator(self, seed: Definition, axis_map: AxisMap) -> StreamedTranslator:
        def absorbs(definition: Definition) -> bool:
            free = definition not in self._forming.cycles and definition not in self.claimed
            return free and definition.kind not in ("result", "external")

        translator = StreamedTranslator(self._nest, axis_map, absorbs, is_half(_product_dtype(seed)))
        translator.members[seed] = _own_axes(translator, seed)
        return translator

    def _grow(self, seed: Definition, axis_map: AxisMap) -> tuple[list[list[Definition]], dict[Definition, str]]:
        """The recurrences and single equations that can join, in order; and why some of those must be stored."""
        stops: dict[Definition, str] = {}
        translator, units = self._translator(seed, axis_map), []
        # No other chain takes wider data, and two products are enough to tell the user so.
        most = MOST_PIPELINES if is_half(_product_dtype(seed)) or _over_list(axis_map) else 1
        behind: set[Definition] = set()  # outside the chain, and waiting for it
        near = {seed, *self._beside(seed, axis_map)}  # these, and the readers of the chain
        waiting = set(near)  # the readers of what is behind it too
        places = self._order.places
        first, last = min(places[each] for each in near), max(places[each] for each in near)
        for place in range(first, len(self._order.units)):
            if place > last:
                break
            unit = self._order.units[place]
            if waiting.isdisjoint(unit):
                continue
            readers = [reader for each in unit for reader in self._forming.readers[each]]
            waiting.update(readers)
            if near.isdisjoint(unit):
                behind.update(unit)
                continue
            needs = {source for definition in unit for source in sources(definition)}
            if not all(self._forming.may_share_a_stage(seed, each) for each in unit):
                reason = "it is kept for the backward pass, or for another step of the loop over layers"
            elif not needs.isdisjoint(behind):
                reason = "its reader also needs a value that is computed from all of it"
            elif not (reason := self._join(translator, unit)):
                units.append(unit)
                near.update(readers)
                last = max([last, *(places[each] for each in readers)])
                if len(find("dot", *(each.body for unit in units for each in unit))) > most:
                    break  # no block holds that many, so all that follows would be dropped again
                continue
            stops = dict.fromkeys((needs & translator.members.keys()) | {seed} & set(unit), reason) | stops
            if seed in unit:
                break
            behind.update(unit)
        return units, stops

    def _beside(self, seed: Definition, axis_map: AxisMap) -> list[Definition]:
        """The other products of the same derived loop, which may share the seed's scores."""
        alike = self._by_outer_axes[seed.axes[:-1]] if axis_map.loop in self._nest.pair_loops else []
        return [each for each in alike if each not in self.claimed and find("dot", each.body)]

    def _join(self, translator: StreamedTranslator, unit: list[Definition]) -> str:
        """Gives the reason why it cannot, or "" if it has."""
        if any(each.kind == "alarm" or each in self.claimed for each in unit):
            return "its reader is a check, or belongs to another kernel"
        if len(translator.members) + len(unit) > _MOST_EQUATIONS:
            return "too many operations follow it for one kernel"
        before = translator.checkpoint()
        try:
            self._add(translator, unit)
        except Unchainable as reason:
            translator.restore(before)
            return str(reason) or "its reader goes through it along other lists than it is computed by"
        return ""

    def _add(self, translator: StreamedTranslator, definitions: list[Definition]) -> None:
        """Match their axes with the chain's, through their reads of those that are matched, and translate them."""
        members = translator.members
        while waiting := [each for each in definitions if each not in members]:
            found = next(((x, read) for x in waiting for read in self._reads[x] if read.detail in members), None)
            if found:
                members[found[0]] = _matching(translator, *found)
            else:
                members[waiting[0]] = _own_axes(translator, waiting[0])
        for definition in definitions:
            translator(translator.in_place(definition))
        translator.close_states()

    def _claim(self, seed: Definition, axis_map: AxisMap, members: list[Definition], over_pairs: bool) -> None:
        translator = self._translator(seed, axis_map)
        self._add(translator, members)
        copies = self._stored_copies(translator, members) if axis_map.loop in self._nest.pair_loops else {}
        readers = {reader for each in members for reader in self._forming.readers[each]}.difference(members, copies)
        outside = [read for reader in readers for read in self._reads[reader]]
        outside += self._forming.repeated_reads
        stores, rolling = dict(copies), []
        for definition in members:
            wanted = [read for read in outside if read.detail is definition]
            if wanted or definition.kind in ("result", "stacked"):
                rolling_axis = _only_last_step(translator, definition, wanted)
                stores[definition] = _store(translator, definition, rolling_axis)
                rolling.append((definition, rolling_axis))
        translator.close_states()
        chain = arrange_chain(axis_map, list(stores.values()))
        if not saves_memory(chain):
            raise Unchainable
        shape = choose_shape(chain, over_pairs, self._forming.schedule, self._forming.target)
        definitions = [*members, *copies, *self._spared(translator.absorbed, members, chain)]
        for definition, rolling_axis in rolling:
            definition.rolling_axis = rolling_axis
        products = find("dot", *(definition.body for definition in definitions))
        column = None if axis_map.cut and _over_list(axis_map) else seed.axes[-1]
        definitions.sort(key=lambda definition: definition is not seed)
        axes = axis_map.points, axis_map.rows, axis_map.lines, column
        stage = StreamedChainStage(definitions, products, *axes, chain=chain, shape=shape)
        stage.served = self._forming.reads_among(definitions)
        stage.repeated = sorted(translator.absorbed - set(definitions), key=self._order.numbers.__getitem__)
        self._forming.claim(stage)

    def _stored_copies(self, translator: StreamedTranslator, members: list[Definition]) -> dict[Definition, Store]:
        """The equations that only regroup a member, as a list of tokens does its blocks. They are stored straight."""
        found = {}
        readers = {reader for each in members for reader in self._forming.readers[each] if reader not in self.claimed}
        for copy in sorted(readers.difference(members), key=self._order.numbers.__getitem__):
            if (source := copied_from(copy)) in members and source and self._forming.may_share_a_stage(copy, source):
                value = translator.in_place(source)
                if placed := inverse_of(copy, value.operands):
                    found[copy] = translator.store(placed[0], translator(value), placed[1])
        return found

    def _spared(self, absorbed: set[Definition], members: list[Definition], chain: Chain) -> list[Definition]:
        """The absorbed equations that nobody reads any longer."""
        near = absorbed.union(*(self._forming.readers[each] for each in absorbed))
        others = (each for each in near if (each not in absorbed or each.loop) and each not in members)
        wanted = [*external_reads(chain), *self._forming.repeated_reads]
        starts = [*others, *(read.detail for read in wanted if isinstance(read.detail, Definition))]
        needed = reachable(starts, lambda each: [source for source in sources(each) if source in absorbed])
        return sorted(absorbed - needed, key=self._order.numbers.__getitem__)


def _own_axes(translator: StreamedTranslator, seed: Definition) -> dict[Axis, Axis]:
    own = (*translator.axis_map.fixed, translator.axis_map.loop)
    return {axis: axis if axis in own else translator.column(axis.size or 0) for axis in seed.axes}


def _matching(translator: StreamedTranslator, reader: Definition, read: Expression) -> dict[Axis, Axis]:
    axis_map, theirs = translator.axis_map, translator.members[read.detail]
    found = {
        index.detail: theirs[axis]
        for axis, index in indices_of(read).items()
        if theirs[axis] in axis_map.fixed and index.operation == "axis" and index.detail in reader.axes
    }
    for axis in reader.axes:
        if axis not in found:
            found[axis] = translator.column(axis.size) if axis.kind == "leaf" and axis.size else axis_map.loop or axis
        length = algebra.substitute(axis.length, {own: algebra.at(other) for own, other in found.items()})
        if length is not found[axis].length or (axis.capacity is not axis.length and axis is not axis_map.loop):
            raise Unchainable
    matched = set(found.values())
    if len(matched) < len(found) or matched - axis_map.columns(matched) - {axis_map.loop} != set(axis_map.fixed):
        raise Unchainable
    translator.column_of(*map(algebra.at, matched))
    return found


def _only_last_step(translator: StreamedTranslator, definition: Definition, wanted: list[Expression]) -> Axis | None:
    """The equation's loop, if nothing outside the chain reads it before the end of that."""
    axis_map = translator.axis_map
    loop = next((own for own, axis in translator.members[definition].items() if axis is axis_map.loop), None)
    if loop is None or axis_map.cut or loop.kind != "sequential" or definition.kind in ("result", "stacked"):
        return None
    return loop if reads_only_the_end(wanted, loop) else None


def _store(translator: StreamedTranslator, definition: Definition, rolling_axis: Axis | None) -> Store:
    target, condition, loop = translator.in_place(definition), algebra.TRUE, translator.axis_map.loop
    if rolling_axis and loop:
        target, condition = at_the_end(target, loop)
    return translator.store(target, translator(target), condition)
