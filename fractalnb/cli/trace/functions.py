"""Each of the user's functions as a graph of its operations."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fractalnb.cli.page import Details, Heading, Part
from fractalnb.cli.rendering import counted
from fractalnb.cli.trace.fitting import listed, word
from fractalnb.cli.trace.graph import Graph, Node
from fractalnb.ir.pointwise import POINTWISE
from fractalnb.ir.printer import Names
from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Block, Statement, Variable, inputs_of, walk
from fractalnb.runtime.explain.accesses import Access, find_accesses, sliced
from fractalnb.runtime.explain.work import Work

_MOST_FUNCTIONS, _MOST_FOLDED, _MOST_NAMES = 8, 32, 24
_OPERATOR = re.compile(r"\{0\} (\S+) \{1\}")
# Others, such as a softmax over a list, bring their own functions.
_TAKING_FUNCTIONS = {
    f"ft.{name}"
    for name in ("map", "forall", "filter", "filterall", "scan", "fold", "reduce", "map_accum", "while_loop", "unfold")
}
_SIGNS = {"dot": "@", "divide": "/"}


@dataclass(frozen=True)
class _Body:
    title: str
    block: Block[Type]
    kinds: list[str]  # of the parameters
    accesses: dict[Statement[Type], Access]


def functions(work: Work) -> Iterator[Part]:
    yield (
        "Each function is drawn as a graph. A value flows down from the operation that makes it to those that use "
        "it. The function's inputs are arguments, elements of lists, states, and values of an enclosing function."
    )
    bodies = _bodies(work.call.function)

    def drawn(chosen: list[_Body]) -> list[Part]:
        return [part for body in chosen for part in (Heading(body.title, 2), _graph(body).figure())]

    yield from drawn(bodies[:_MOST_FUNCTIONS])
    if rest := bodies[_MOST_FUNCTIONS:]:
        yield f"{counted(len(rest), 'more function')} left out. `show --stage ir` prints them all."
        yield Details("More functions", drawn(rest[:_MOST_FOLDED]))


def function_graphs(function: Function) -> list[Graph]:
    return [_graph(body) for body in _bodies(function)]


def pattern_name(statement: Statement[Type]) -> str:
    """Such as "fold(layer)"."""
    source = statement.regions[0].source
    if source is None:
        return statement.operation
    pattern = source.pattern.removeprefix("ft.")
    return (
        f"{pattern}({word(source.name, 30)})"
        if source.pattern in _TAKING_FUNCTIONS
        else f"{pattern}'s {statement.operation}"
    )


def _bodies(function: Function) -> list[_Body]:
    """A function that Python's own loop traced several times is drawn once."""
    place = f" ({function.location})" if function.location else ""
    arguments = ["argument"] * len(function.body.parameters)
    accesses = find_accesses(function)
    found: dict[object, _Body] = {None: _Body(word(function.name) + place, function.body, arguments, accesses)}
    inside_accesses = set(walk(Block(statements=list(accesses))))
    for statement in walk(function.body):
        for region in () if statement in inside_accesses else statement.regions:
            if (source := region.source) and source.pattern in _TAKING_FUNCTIONS:
                states = statement.attributes.get("states", 0)
                kinds = ["state"] * states + ["element"] * (len(region.parameters) - states)
                title = f"{word(source.name)} ({source.location}), at each step of {source.pattern}"
                key = source, tuple(inner.operation for inner in region.statements)
                found.setdefault(key, _Body(title, region, kinds, accesses))
    return list(found.values())


def _graph(body: _Body) -> Graph:
    block, graph, names = body.block, Graph(body.title), Names()
    kinds = dict(zip(block.parameters, body.kinds, strict=True))
    for parameter in block.parameters:
        names(parameter)
    makers: dict[Variable[Type], Statement[Type]] = {}
    numbers: dict[Variable[Type], str] = {}  # constants, which stand in their readers' labels

    def add(key: object, node: Node, reads: list[Variable[Type]]) -> None:
        for variable in reads:
            if variable not in numbers:
                if variable not in makers and variable not in graph.nodes:
                    note = f"{kinds.get(variable, 'enclosing')}, {variable.type}"
                    graph.nodes[variable] = Node(names(variable), "input", note)
                node.sources[makers.get(variable, variable)] = ""
        graph.nodes[key] = node

    def spelled(variable: Variable[Type]) -> str:
        return numbers.get(variable) or names(variable)

    used = {*block.results, *(operand for statement in walk(block) for operand in statement.operands)}
    line = None
    for statement in block.statements:
        results = [result for result in statement.results if result in used]
        if not results:
            continue
        if statement.operation == "constant" and not (results[0].type.shape or results[0].type.depth):
            numbers[results[0]] = str(statement.attributes["value"][()])
            continue
        access = body.accesses.get(statement)
        if access and access.padding:  # its join is drawn above it
            access = replace(access, sources=[statement.operands[0]], padding=None)
        call = access.call(spelled) if access else _call(statement, [spelled(each) for each in statement.operands])
        note = str(results[0].type)
        if statement.location and statement.location != line:
            line = statement.location
            note += f"  line {line.line}"
        node = Node(f"{listed([names(result) for result in results], _MOST_NAMES)} = {call}", note=note)
        node.kind = (
            "loop" if statement.regions and not access else "product" if statement.operation == "dot" else "plain"
        )
        add(statement, node, inputs_of([statement]))
        makers |= dict.fromkeys(results, statement)
    results = list(dict.fromkeys(block.results))
    add("return", Node(f"return {listed([spelled(result) for result in results], _MOST_NAMES)}"), results)
    return graph


def _call(statement: Statement[Type], operands: list[str]) -> str:
    operation, attributes = statement.operation, statement.attributes
    if statement.regions:
        states, direction = attributes.get("states", 0), " backwards" * bool(attributes.get("reverse"))
        start = f" from {listed(operands[:states], _MOST_NAMES)}" if states else ""
        return f"{pattern_name(statement)}{direction} over {listed(operands[states:], _MOST_NAMES)}{start}"
    operator = _OPERATOR.fullmatch(POINTWISE[operation].kernel) if operation in POINTWISE else None
    if (sign := operator[1] if operator else _SIGNS.get(operation)) and len(operands) == 2:
        return f" {sign} ".join(operands)
    if operation == "slice":
        whole, part = statement.operands[0].type.shape, statement.results[0].type.shape
        cuts = zip(attributes["starts"], attributes["steps"], part, whole, strict=True)
        return f"{operands[0]}[{', '.join(_cut(*cut) for cut in cuts)}]"
    if operation in ("index", "take", "first"):
        return f"{operands[0]}[{operands[1] if operation != 'first' else 0}]"
    if operation == "sublist":
        return sliced(operands[0], operands[1:], attributes["step"])
    if operation == "pack":
        return f"[{listed(operands, _MOST_NAMES)}]"
    return f"{attributes.get('kind', operation)}({listed(operands, _MOST_NAMES)})"


def _cut(start: int, step: int, count: int, whole: int) -> str:
    if (start, step, count) == (0, 1, whole):
        return ":"
    stop = start + step * count
    return f"{start}:{stop if stop >= 0 else ''}" + (f":{step}" if step != 1 else "")
