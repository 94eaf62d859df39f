"""Equivalence of factors that differ only in quotes, spaces, brackets or keyword order."""

import ast
from collections.abc import Collection, Iterable

from pymode.formula.syntax import find_operands, quote_name

CATEGORICAL_FUNCTIONS = ("C", "factor")


def parse_expression(code: str) -> ast.expr | None:
    """Return the syntax tree of `code`, or None if it is not a Python expression."""
    try:
        return ast.parse(code.strip(), mode="eval").body
    except SyntaxError:
        return None


def match_call(code: str, functions: Collection[str]) -> ast.Call | None:
    """Return the syntax tree of `code` if it is a call of one of `functions`."""
    if "(" not in code:
        return None
    node = parse_expression(code)
    if isinstance(node, ast.Call) and ast.unparse(node.func) in functions:
        return node
    return None


def unwrap_calls(code: str, functions: Collection[str]) -> str:
    """Return the canonical first argument of any outer calls of `functions`: g for ``C(g)``."""
    while (call := match_call(code, functions)) and call.args:
        code = ast.unparse(call.args[0])
    return canonicalize_code(code)


def canonicalize_code(code: str) -> str:
    """Return a string that is equal for all equivalent spellings of `code`."""
    node = None if code.isidentifier() else parse_expression(code)
    return code if node is None else ast.unparse(_Canonicalizer().visit(node))


def canonicalize_term(term: Iterable[str]) -> frozenset[str]:
    """Return a key that is equal for all spellings and orders of the factors of `term`."""
    return frozenset(map(canonicalize_code, term))


class _Canonicalizer(ast.NodeTransformer):
    """Sorts keyword arguments, and replaces ``Q("name")`` where the bare name is valid."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.keywords.sort(key=lambda keyword: keyword.arg or "")
        match node:
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                if all(quote_name(part) == part for part in name.split(".")):
                    return ast.Name(name)
        return node


class Spellings:
    """Maps equivalent codes to the first one seen, so that labels keep the user's spelling."""

    def __init__(self, codes: Iterable[str] = ()) -> None:
        self._first_spellings: dict[str, str] = {}
        for code in codes:
            self.unify_code(code)

    def unify_code(self, code: str) -> str:
        """Return the first spelling of `code`, and register `code` if it is new."""
        return self._first_spellings.setdefault(canonicalize_code(code), code)

    def unify_operands(self, right_side: str) -> str:
        """Return the right side of a formula with each factor in its first spelling."""
        segments = []
        previous_end = 0
        for span in find_operands(right_side):
            code = right_side[span]
            is_exponent = code.startswith("(")  # no other operand includes its brackets
            segments.append(right_side[previous_end : span.start])
            segments.append(code if is_exponent else self.unify_code(code))
            previous_end = span.stop
        return "".join(segments) + right_side[previous_end:]
