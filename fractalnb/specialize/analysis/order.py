"""A topological order of the equations, which stays valid as stages are formed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from fractalnb.ir.nest import Definition
from fractalnb.specialize.analysis.dependence import components, sources


class Order:
    """`units` are recurrences, stages and single equations, each after all that it needs. Some are left empty.

    So a search for a path between two equations can keep to the units between them, however long the program is.
    """

    def __init__(self, definitions: Sequence[Definition]) -> None:
        self._needs = {definition: sources(definition) for definition in definitions}
        self.numbers = {definition: number for number, definition in enumerate(definitions)}
        self.units = components(definitions, self._needs.__getitem__)
        self.places = {each: place for place, unit in enumerate(self.units) for each in unit}
        self._ancestors: dict[Definition, int] = {}  # a bit for each equation that it needed before any was united
        for unit in self.units:
            needed = (self._ancestors.get(source, 0) for each in unit for source in self._needs[each])
            self._ancestors |= dict.fromkeys(unit, functools.reduce(operator.or_, needed, self._bits(unit)))

    def _bits(self, definitions: Iterable[Definition]) -> int:
        return sum(1 << self.numbers[each] for each in set(definitions))

    def surely_needs(self, readers: Iterable[Definition], others: Iterable[Definition]) -> bool:
        """Without a search, as a forward and a backward pass are far apart. A path through a stage may be missed."""
        wanted = self._bits(others)
        return any(self._ancestors[reader] & wanted for reader in readers)

    def unite(self, members: Sequence[Definition]) -> None:
        """From now on they are one: what waits for any of them waits for all. Only those between them change places."""
        for member in members:
            self._needs[member] = list(dict.fromkeys([*self._needs[member], *sources(member), *members]))
        first = min(self.places[each] for each in members)
        stop = max(self.places[source] for each in members for source in self._needs[each]) + 1
        behind, ahead = set(members), []  # only what needs them may have to move
        for unit in self.units[first:stop]:
            if behind.isdisjoint(unit) and all(behind.isdisjoint(self._needs[each]) for each in unit):
                ahead += [unit] * bool(unit)
            else:
                behind.update(unit)
        ordered = sorted(behind, key=self.numbers.__getitem__)
        units = [*ahead, *components(ordered, lambda each: filter(behind.__contains__, self._needs[each]))]
        self.units[first:stop] = [*units, *([] for _ in range(stop - first - len(units)))]
        self.places |= {each: place for place, unit in enumerate(units, first) for each in unit}
