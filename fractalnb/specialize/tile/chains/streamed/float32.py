"""A streamed chain's products of float32, by `mma` as tf32, or by FMA.

The depth goes eight at a time. Of each eight, the four threads that share a row of an accumulator hold two each. So an
accumulator is a left operand as it is, if the right operand is read in the same order. For `mma` each thread reads its
own two. For FMA it goes through those of all four.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir import algebra
from fractalnb.ir.chain import PipelineKey, Product
from fractalnb.ir.expression import INDEX, Axis, Expression
from fractalnb.ir.skeleton import Variable
from fractalnb.ir.tile import Tile
from fractalnb.specialize.analysis.addresses import QUAD
from fractalnb.specialize.tile.builder import Value, broadcast
from fractalnb.specialize.tile.chains.streamed.mma import PanelLowering
from fractalnb.specialize.tile.chains.streamed.site import StreamedSite
from fractalnb.specialize.tile.dots import Factor, Pair
from fractalnb.specialize.tile.evaluation import held
from fractalnb.specialize.tile.layouts import RUN
from fractalnb.specialize.tile.placement import named, ramp

_DEPTH = QUAD * RUN


class Tf32Lowering(PanelLowering):
    def __init__(self, site: StreamedSite) -> None:
        super().__init__(site)
        self._floats = Variable(Tile(FLOAT32, (0,), "shared"), "floats")
        site.task.kernel.shared.append(self._floats)
        start = held(self.builder.call("shared_address", [self._floats], Tile(INDEX)))
        self._first_word = named(site.task, algebra.quotient(algebra.subtract(self._panels.base, start), 4), "panels")
        self._holder = site.lane  # the thread of the four whose depths are being multiplied

    def packed(self, value: Expression, column: Axis) -> Value:
        return self.site.within(self.site(value), column, 0.0)

    def pair(self, left: Factor, right: Factor, depth: int, dtype: str) -> Pair:
        return Pair(left, right, depth // _DEPTH, "tf32")

    def read(self, key: PipelineKey, first: Expression, count: int, right: bool, piece: int) -> Value:
        """A row for every eighth row or column of the operand, with two depths of it."""
        own = algebra.add(first, self.site.quad, ramp(self.site.task, "down", count // 8, 1, 8))
        return self._load(key, own, piece, "across", RUN if self.site.operands[key].summed else 1)

    def _load(self, key: PipelineKey, own: Expression, piece: int, direction: str, width: int) -> Value:
        """The two depths, in that `direction` of a fragment, of the rows or columns `own`."""
        (panel, place), site = self._panel(key), self.site
        along, deeper = (panel.pitch // 4, 1)[:: 1 if panel.depth_contiguous else -1]
        depths = algebra.affine([(self._holder, RUN), (ramp(site.task, direction, RUN, RUN, RUN), 1)])
        terms = [(self._first_word, 1), (algebra.quotient(place, 4), 1), (own, along), (depths, deeper)]
        index = site.plain(algebra.add(held(site.plain(algebra.affine(terms))), piece * _DEPTH * deeper))
        operands = [self._floats, index, site.plain(algebra.TRUE)]
        return self.builder.effect("load", operands, [broadcast(FLOAT32, index)], width=width)[0]


class FmaLowering(Tf32Lowering):
    def read(self, key: PipelineKey, first: Expression, count: int, right: bool, piece: int) -> Value:
        """A right operand has a row for each of the two depths, with the columns of the thread's accumulator."""
        if not right:
            return super().read(key, first, count, right, piece)
        summed = self.site.operands[key].summed
        runs = ramp(self.site.task, "down" if summed else "across", count // QUAD, RUN, _DEPTH)
        own = algebra.affine([(first, 1), (self.site.lane, RUN), (runs, 1)])
        value = self._load(key, own, piece, "across" if summed else "down", RUN)
        turned = replace(value.type, shape=value.type.shape[::-1])
        return self.builder.value("transpose", [value], turned) if summed else value

    def start(self, product: Product, pairs: Iterable[Pair], total: Value | None) -> Value:
        builder, type = self.builder, Tile(FLOAT32, self.site.shape_of(product.column))
        builder.location = product.location
        total = builder.copy(total, product.name) if total else builder.zeros(type, product.name)
        for pair in pairs:
            add = functools.partial(self._add_depths, pair)
            (total,) = builder.loop("holder", builder.constant(0), builder.constant(QUAD), 1, [total], add)
        return total

    def _add_depths(self, pair: Pair, holder: Value, total: Value) -> list[Value]:
        """All those that one of the four threads holds."""
        builder, site, self._holder = self.builder, self.site, held(holder, QUAD - 1)
        lane = site.plain(algebra.affine([(site.quad, QUAD), (self._holder, 1)]))
        assert callable(pair.right)
        for piece in range(pair.slices):
            if callable(pair.left):
                left = pair.left(piece)
            else:
                own = builder.value("part", [pair.left], Tile(FLOAT32, (2, RUN)), first=piece * RUN)
                (left,) = builder.effect("shuffle_from", [own, lane], [own.type])
            right = pair.right(piece)
            for depth in range(RUN):
                column = builder.value("part", [left], Tile(FLOAT32, (2, 1)), first=depth)
                row = builder.value("row", [right], Tile(FLOAT32, (1, total.type.shape[1])), number=depth)
                total = builder.pointwise("add", FLOAT32, total, builder.pointwise("multiply", FLOAT32, column, row))
        return [total]
