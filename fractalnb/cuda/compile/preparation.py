"""A rewrite of a kernel that keeps its meaning, for what Numba cannot be told in any other way."""

from __future__ import annotations

import ast
import contextlib

# Which arguments of a `tile` function are values of its working dtype. By default all are.
_VALUES = {
    "full": slice(2, 3),
    "store": slice(2, 3),
    "invert": slice(1, 3),
    **dict.fromkeys(("down", "across", "bits", "part", "row", "transpose", "reduce", "cast", "round_to"), slice(0)),
    **dict.fromkeys(("load", "fetch", "address", "fma"), slice(0)),
}


def prepare(tree: ast.Module) -> ast.Module:
    return ast.fix_missing_locations(_Preparation().visit(tree))


class _Preparation(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.Call:
        """Pass bare literals as text. They yield to the other operands' dtype, but to Numba `0.5` is just a float64."""
        self.generic_visit(node)
        match node.func:
            case ast.Attribute(ast.Name("tile"), name):
                values = _VALUES.get(name, slice(None))
                node.args[values] = map(_marked, node.args[values])
        return node


def _marked(argument: ast.expr) -> ast.expr:
    if isinstance(argument, ast.Constant | ast.UnaryOp):
        with contextlib.suppress(ValueError):
            value = ast.literal_eval(argument)
            if isinstance(value, int | float):
                return ast.copy_location(ast.Constant(repr(value)), argument)
    return argument
