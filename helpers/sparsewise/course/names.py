"""Which global names a cell sets, and which it takes from other cells."""

import ast
import symtable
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
    for statement in ast.parse(source).body:
        scope = symtable.symtable(ast.unparse(_AsGenerators().visit(statement)), "<cell>", "exec")
        sets = {s.get_name() for s in scope.get_symbols() if s.is_assigned() or s.is_imported()}
        now, later = _globals_read(scope)
        if isinstance(statement, ast.AugAssign):
            now |= sets
        elif not isinstance(statement, ast.Assign):
            now -= sets  # a loop or a block sets its names before it reads them
        names.takes.update(now - names.sets)
        names.reads_later.update(later)
        names.sets.update(sets)
    return names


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
