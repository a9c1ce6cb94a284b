"""Lowers a kernel's statements to a graph of nodes."""

from __future__ import annotations

import ast
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.data.errors import ProgramError
from fractalnb.emulator import loops
from fractalnb.emulator.arithmetic import truth
from fractalnb.emulator.builder import Scope, assignments_in, reader
from fractalnb.emulator.calls import Calls, parameters_of
from fractalnb.emulator.expressions import refusal
from fractalnb.emulator.indexing import set_item
from fractalnb.emulator.machine import Code, Expression, Node
from fractalnb.emulator.names import Function, Symbol
from fractalnb.emulator.report import Place, Unsupported
from fractalnb.emulator.values import Array, kind_of

if TYPE_CHECKING:
    from fractalnb.emulator.machine import Group


def lower(kernel: Function) -> Code:
    lowering = Statements()
    lowering.place = Place(kernel.file, kernel.tree.lineno)
    lowering.scopes.append(Scope(kernel, "", Node(), assignments_in(kernel.tree)))
    try:
        parameters = parameters_of(kernel)
        with np.errstate(all="ignore"):
            lowering.body(kernel)
    except (Unsupported, TypeError) as error:
        raise ProgramError(f"{lowering.place.file}:{lowering.place.line}: {error}") from None
    lowering.jump(None)
    written, waiting = set(), list(lowering.written)
    while waiting:
        if (variable := waiting.pop()) not in written:
            written.add(variable)
            waiting.extend(lowering.aliases[variable])
    shared_bytes = sum(declaration.size for declaration in lowering.shared_arrays.values())
    return Code(kernel.name, lowering.entry, tuple(parameters), frozenset(written), lowering.intrinsics, shared_bytes)


class Statements(Calls):
    def body(self, function: Function) -> None:
        tree = function.tree
        self.statements(tree.body if isinstance(tree.body, list) else [ast.copy_location(ast.Return(tree.body), tree)])
        if self.scope.suffix:
            self.assign("return" + self.scope.suffix, lambda group: None)
        self.follow(self.scope.end)

    def statements(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            self.place = self.place_of(node)
            self.statement(node)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                self.target_name = target.id if isinstance(target, ast.Name) else "an array"
                self._note_unpacked_constants(target, value)
                if not (isinstance(target, ast.Name) and self.bind(self.scope, target.id, value)):
                    self._store(target, self.value(value), self.sources(value))
            case ast.Assign(targets=targets, value=value):
                held = self.hold(self.value(value))
                for target in targets:
                    self._store(target, held, self.sources(value))
            case ast.AugAssign():
                self._update(node)
            case ast.If():
                self._if(node)
            case ast.For() | ast.While():
                self._loop(node)
            case ast.Continue():
                self._leave(self.scope.loops[-1][0])
            case ast.Break():
                self._leave(self.scope.loops[-1][1])
            case ast.Return(value=result):
                if self.scope.suffix:
                    self.assign("return" + self.scope.suffix, self.value(result or ast.Constant(None)))
                elif result is not None and self.static(result) is not None:
                    raise Unsupported("a kernel cannot return a value; write it to an array")
                self._leave(self.scope.end)
            case ast.Raise():
                self.emit(functools.partial(_raise, ast.unparse(node)))
            case ast.FunctionDef(name=name):
                outer = self.scope.function
                self.scope.known[name] = Function(node, outer.file, outer.namespace, {}, self.scope)
            # As on a GPU, assertions are compiled only for debugging.
            case ast.Pass() | ast.Global() | ast.Assert() | ast.AnnAssign() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr(value=ast.Name() | ast.Attribute() as name) if isinstance(
                self.static(name), Symbol | Function
            ):
                raise Unsupported(f"{ast.unparse(name)} is named but not called, so this line does nothing. Add ()")
            case ast.Expr(value=value):
                self.emit(self.value(value))
            case _:
                raise refusal(node)

    def _note_unpacked_constants(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Tuple) and type(items := self.folded(value)) is tuple:
            for element, item in zip(target.elts, items):
                if isinstance(element, ast.Name) and self.scope.assignments[element.id] == 1:
                    self.constants[element.id + self.scope.suffix] = item

    def _leave(self, target: Node) -> None:
        self.jump(target)
        self.start(Node())

    def _store(self, target: ast.expr, value: Expression, sources: set[str]) -> None:
        match target:
            case ast.Name(id=name):
                self.aliases[name + self.scope.suffix] |= sources
                self.assign(name + self.scope.suffix, value)
            case ast.Tuple(elts=elements) | ast.List(elts=elements):
                held = self.hold(lambda group: _unpack(group, value(group), len(elements)))
                for index, element in enumerate(elements):
                    self._store(element, _item(held, index), sources)
            case ast.Subscript(value=owner, slice=key):
                self.written |= self.sources(owner)
                value = self.hold(value) if self.splits(target) else value
                container, subscript = self.each([owner, key])
                self._set(container, subscript, value)
            case _:
                raise refusal(target)

    def _set(self, owner: Expression, key: Expression, value: Expression) -> None:
        place = self.place

        def step(group: Group) -> None:
            result, container, index = value(group), owner(group), key(group)
            group.place = place
            set_item(group, container, index, result)

        self.emit(step)

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Name):
            variable = target.id + self.scope.suffix
            self.assign(variable, self.operation(type(node.op), reader(variable), self.value(node.value)))
        elif isinstance(target, ast.Subscript):
            self.written |= self.sources(target.value)
            owner, key = map(self.hold, self.each([target.value, target.slice]))
            old = self.hold(self.item(owner, key, self.place))
            self._set(owner, key, self.operation(type(node.op), old, self.value(node.value)))
        else:
            raise refusal(target)

    def _condition(self, node: ast.expr) -> Expression:
        test = self.value(node)
        return lambda group: truth(test(group))

    def _if(self, node: ast.If) -> None:
        if isinstance(constant := self.static(node.test), np.generic):
            self.statements(node.body if constant else node.orelse)  # Numba does not compile the other side either
            return
        end = Node()
        otherwise = Node() if node.orelse else end
        self.branch(self._condition(node.test), Node(), otherwise)
        self.statements(node.body)
        if node.orelse:
            self.jump(end)
            self.start(otherwise)
            self.statements(node.orelse)
        self.follow(end)

    def _loop(self, node: ast.For | ast.While) -> None:
        place, head, latch, end = self.place, Node(), Node(), Node()
        otherwise = Node() if node.orelse else end
        if isinstance(node, ast.For):
            source = self.hold(self.value(node.iter))

        def enter(group: Group) -> None:
            group.rounds = (*group.rounds, head.index, 0)

        self.emit(enter)
        self.depth += 2
        self.follow(head)
        if isinstance(node, ast.For):
            self.branch(lambda group: group.rounds[-1] < loops.length_of(source(group)), Node(), otherwise)
            item = lambda group: loops.item_of(group, source(group), group.rounds[-1])
            self._store(node.target, item, self.sources(node.iter))
        else:
            self.branch(self._condition(node.test), Node(), otherwise)
        self.scope.loops.append((latch, end))
        self.statements(node.body)
        self.scope.loops.pop()
        self.place = place
        self.follow(latch)
        self.emit(loops.next_round)
        if isinstance(node, ast.While):
            self.emit(loops.never_ends if self._is_endless(node) else loops.watch_while)
        self.jump(head)
        self.depth -= 2
        self.start(otherwise)
        if node.orelse:
            self.statements(node.orelse)
            self.follow(end)

    def _is_endless(self, node: ast.While) -> bool:
        """Whether nothing leaves the loop or changes its condition. Counting its rounds would take a minute."""
        body = [inner for statement in node.body for inner in ast.walk(statement)]
        if any(isinstance(inner, (ast.Break, ast.Return, ast.Raise)) for inner in body):
            return False
        assigned = {inner.id for inner in body if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store)}

        def may_change(part: ast.AST) -> bool:
            match part:
                case ast.Name(id=name):
                    return name in assigned
                case ast.Subscript(value=ast.Attribute(attr="shape")):
                    return False
                case ast.Call(func=callee):
                    return self.static(callee) != Symbol("len")
            return isinstance(part, ast.Subscript)

        return not any(map(may_change, ast.walk(node.test)))


def _item(items: Expression, index: int) -> Expression:
    return lambda group: items(group)[index]


def _unpack(group: Group, value: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(value, tuple) or np.any(loops.length_of(value) != count):
        raise Unsupported(f"{kind_of(value)} cannot be unpacked into {count} names here")
    return tuple(loops.item_of(group, value, index) for index in range(count)) if isinstance(value, Array) else value


def _raise(text: str, group: Group) -> None:
    raise Unsupported(f"{group.describe(int(group.lanes.ids[0]))} reaches `{text}`")
