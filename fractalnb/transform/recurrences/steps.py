"""The step of a scan: which states each of its values follows from, and tracing some of those values again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Statement, inputs_of
from fractalnb.lang.context import current
from fractalnb.lang.values import wrap
from fractalnb.transform.copying import Copier, Value

Producers = Mapping[Value, Statement[Type]]


class Refusal(Exception):
    """Why a scan cannot take a faster form, in the user's terms."""


class Crosswise(Refusal):
    """The step sums along several axes of its state, so no few threads can hold a part of it with all that reads it."""


class Step:
    """`before` and `after` are the states on either side of the step. `producers` also knows the values outside it."""

    def __init__(self, scan: Statement[Type], producers: Producers) -> None:
        (self.body,), count = scan.regions, scan.attributes["states"]
        self.scan, self.producers = scan, producers
        self.before, self.elements = self.body.parameters[:count], self.body.parameters[count:]
        self.after, self.outputs = self.body.results[:count], self.body.results[count:]
        self.initial, self.lists = scan.operands[:count], scan.operands[count:]
        self._states = {state: frozenset([number]) for number, state in enumerate(self.before)}
        for statement in self.body.statements:
            self._states |= dict.fromkeys(statement.results, self.states_in(*inputs_of([statement])))

    def states_in(self, *values: Value) -> frozenset[int]:
        """The numbers of the states that these values follow from."""
        return frozenset().union(*(self._states.get(value, ()) for value in values))

    @functools.cached_property
    def parts(self) -> list[list[int]]:
        """The states, in groups that feed one another. A group comes after those that it reads."""
        needs = [{number, *self.states_in(value)} for number, value in enumerate(self.after)]
        while (wider := [own.union(*(needs[other] for other in own)) for own in needs]) != needs:
            needs = wider
        groups: dict[frozenset[int], list[int]] = {}
        for number, own in enumerate(needs):
            groups.setdefault(frozenset(own), []).append(number)
        return [groups[key] for key in sorted(groups, key=len)]

    @property
    def has_checks(self) -> bool:
        return any(not statement.results for statement in self.body.statements)

    def needed_for(self, wanted: Iterable[Value], known: Iterable[Value] = ()) -> list[Statement[Type]]:
        """The statements of the step that compute `wanted` from `known`, in order."""
        given, found = set(known), []
        missing = set(wanted) - given
        for statement in reversed(self.body.statements):
            if not missing.isdisjoint(statement.results):
                found.append(statement)
                missing |= set(inputs_of([statement])) - given
        return found[::-1]

    def evaluate(self, wanted: Sequence[Value], known: dict[Value, Any]) -> list[Any]:
        """Trace `wanted` again, given traced values for some of the step's own. Those on the way are added to them."""
        copier = Copier({value: given.variable for value, given in known.items()})
        for statement in self.needed_for(wanted, known):
            for old, new in zip(statement.results, copier.statement(statement), strict=True):
                copier.renamed[old] = known.setdefault(old, wrap(new)).variable
        return list(map(wrap, copier.copies(wanted)))


# Gives what traces the scan's replacement and returns its results, or None to leave the scan as it is.
Rule = Callable[[Step], Callable[[], Sequence[Any]] | None]


def rewrite_scans(function: Function, rule: Rule) -> Function:
    """Offer each scan to `rule`, the innermost first. A `Refusal` is recorded on the scan that it is about."""
    rewriter = _Rewriter(rule)
    rewritten = rewriter.function(function)
    return rewritten if rewriter.changed else function


class _Rewriter(Copier):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self._rule, self.changed = rule, False
        self._producers: dict[Value, Statement[Type]] = {}

    def statement(self, statement: Statement[Type]) -> Sequence[Value]:
        results, statements = super().statement(statement), current().scopes[-1].block.statements
        copy = statements[-1]
        self._producers |= dict.fromkeys(results, copy)
        if copy.operation != "scan":
            return results
        try:
            replacement = self._rule(Step(copy, self._producers))
        except Refusal as refusal:
            copy.attributes["slow"], self.changed = str(refusal), True
            copy.attributes |= {"crosswise": True} if isinstance(refusal, Crosswise) else {}
            return results
        if replacement is None:
            return results
        statements.pop()
        first, self.changed = len(statements), True
        with self.tracing(copy):
            results = [value.variable for value in replacement()]
        self._producers |= {value: each for each in statements[first:] for value in each.results}
        return results
