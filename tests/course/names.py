"""Which global names a cell sets, and which it takes from other cells."""

import ast
import symtable
from collections.abc import Iterator
from typing import NamedTuple


class Names(NamedTuple):
    sets: set[str]
    takes: set[str]  # read before the cell has set them
    reads_later: set[str]  # read by its functions, whenever they are called

    @property
    def needs(self) -> set[str]:
        return self.takes | self.reads_later


def names_in(source: str) -> Names:
    """
    >>> names_in("a = b; c = a; f = lambda d: c + d")[1:]
    ({'b'}, {'c'})
    """
    names = Names(set(), set(), set())
    for statement in _in_order(ast.parse(source)):
        scope = symtable.symtable(ast.unparse(_AsGenerators().visit(statement)), "<cell>", "exec")
        sets = {s.get_name() for s in scope.get_symbols() if s.is_assigned() or s.is_imported()}
        now, later = _globals_read(scope)
        if isinstance(statement, ast.AugAssign):
            now |= sets
        names.takes.update(now - names.sets)
        names.reads_later.update(later)
        names.sets.update(sets)
    return names


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    """The statements of loops and blocks one by one, with each header as the assignment that it is."""
    match node:
        case ast.For(target, value) | ast.withitem(value, ast.expr() as target):
            yield ast.Assign([target], value, lineno=0)
            for statement in [*getattr(node, "body", []), *getattr(node, "orelse", [])]:
                yield from _in_order(statement)
        case ast.Module() | ast.With() | ast.withitem() | ast.If() | ast.While() | ast.Try():
            for child in ast.iter_child_nodes(node):
                yield from _in_order(child)
        case ast.ExceptHandler(_, name, body):
            yield from _in_order(ast.Module([*ast.parse(f"{name or '_'} = None").body, *body], []))
        case _:
            yield node


class _AsGenerators(ast.NodeTransformer):
    """Only a generator expression has a scope of its own in every version of Python."""

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node, ast.DictComp):
            return ast.GeneratorExp(ast.Tuple([node.key, node.value], ast.Load()), node.generators)
        if isinstance(node, ast.ListComp | ast.SetComp):
            return ast.GeneratorExp(node.elt, node.generators)
        return node


def _globals_read(scope: symtable.SymbolTable) -> tuple[set[str], set[str]]:
    now = {s.get_name() for s in scope.get_symbols() if s.is_referenced() and s.is_global()}
    later: set[str] = set()
    for inner in scope.get_children():
        inner_now, inner_later = _globals_read(inner)
        is_function = isinstance(inner, symtable.Function) and inner.get_name() != "genexpr"
        (later if is_function else now).update(inner_now)
        later |= inner_later
    return now, later
