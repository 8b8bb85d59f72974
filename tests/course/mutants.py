"""Small changes to a function's source, of the kind that a reader makes by mistake."""

import ast
import copy

OPERATORS = {
    ast.Add: [ast.Sub, ast.Mult],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Div, ast.Add],
    ast.Div: [ast.Mult, ast.FloorDiv],
    ast.Pow: [ast.Mult],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
    ast.Gt: [ast.GtE, ast.Lt, ast.NotEq],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Lt: [ast.LtE, ast.Gt, ast.NotEq],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Eq: [ast.NotEq, ast.GtE, ast.LtE],
    ast.NotEq: [ast.Eq, ast.Gt],
    ast.Is: [ast.IsNot, ast.Eq],
    ast.IsNot: [ast.Is],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
}
CONFUSED = [
    {"any", "all"},
    {"sum", "mean"},
    {"min", "max"},
    {"sorted", "list"},
    {"isfinite", "isnan", "isinf"},
    {"square", "abs", "sqrt"},
    {"index_add_", "index_copy_"},
    {"index_add", "index_copy"},
    {"zeros_like", "ones_like"},
    {"new_zeros", "new_ones"},
]


def mutants(function):
    """The source of each function that differs from this `ast.FunctionDef` in one place."""
    names = sorted({argument.arg for argument in function.args.args})
    sources = {}
    for place, node in enumerate(ast.walk(function)):
        for replacement in replacements(node, names):
            tree = copy.deepcopy(function)
            changed = Replace(list(ast.walk(tree))[place], replacement).visit(tree)
            sources[ast.unparse(ast.fix_missing_locations(changed))] = None
    return [source for source in sources if source != ast.unparse(function)]


class Replace(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        return self.new if node is self.old else self.generic_visit(node)


def but(node, **fields):
    return type(node)(**{**dict(ast.iter_fields(node)), **fields})


def confused_with(name):
    return [other for names in CONFUSED if name in names for other in sorted(names - {name})]


def replacements(node, arguments):
    match node:
        case ast.BinOp(left, op, right):
            yield from (but(node, op=other()) for other in OPERATORS.get(type(op), []))
            yield from (left, right, but(node, left=right, right=left))
        case ast.AugAssign(target, op, value):
            yield from (but(node, op=other()) for other in OPERATORS.get(type(op), []))
            yield ast.Assign([target], value)
        case ast.BoolOp(op, values):
            yield from (but(node, op=OPERATORS[type(op)][0]()), *values)
        case ast.Compare(_, [op], _):
            yield from (but(node, ops=[other()]) for other in OPERATORS[type(op)])
        case ast.UnaryOp(_, operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Constant(float(value)):
            yield from (ast.Constant(1 - value), ast.Constant(0.0), ast.Constant(1.0))
        case ast.Name(name, ast.Load()):
            others = arguments if name in arguments else confused_with(name)
            yield from (ast.Name(other, ast.Load()) for other in others)
        case ast.Attribute(_, name):
            yield from (but(node, attr=other) for other in confused_with(name))
        case ast.Call(called, positional, keywords):
            yield from [called.value] if isinstance(called, ast.Attribute) else positional[:1]
            yield from (but(node, args=positional[::-1]), but(node, keywords=keywords[1:]))
        case ast.Subscript(value, _, ast.Load()):
            yield value
        case ast.Tuple(members, ast.Load()):
            yield but(node, elts=members[::-1])
        case ast.IfExp(_, body, otherwise):
            yield from (body, otherwise)
        case ast.Return(ast.expr() as value):
            yield ast.Expr(value)
        case ast.comprehension() | ast.For():
            for part in ("[:1]", "[-1:]"):
                yield but(node, iter=ast.parse(f"list({ast.unparse(node.iter)}){part}", mode="eval").body)
    if isinstance(node, ast.comprehension):
        yield but(node, ifs=[])
    if isinstance(node, ast.FunctionDef | ast.For | ast.If):
        yield from (but(node, body=body) for body in rearranged(node.body))


def rearranged(statements):
    """With one statement left out, or two neighbours swapped."""
    for place in range(len(statements)):
        yield statements[:place] + statements[place + 1 :] or [ast.Pass()]
    for place in range(len(statements) - 1):
        yield [*statements[:place], statements[place + 1], statements[place], *statements[place + 2 :]]
