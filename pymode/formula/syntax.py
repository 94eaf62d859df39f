"""Text-level operations on a formula, which separate its own operators from Python's."""

import keyword
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unicodedata import is_normalized

import patsy

type TermCodes = tuple[str, ...]  # the code of each factor of a term; empty for the intercept

QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)""")
# A dot that is not part of a name, a number or an attribute access.
DOT = re.compile(r"(?<![\w.)\]])\.(?![\w.])")
AS_FACTOR = re.compile(r"\bas\.factor\s*\(")
# Python tokens that contain one of the formula's operator characters.
PYTHON_TOKEN = re.compile(r"//|(?<![\w.])[\d.]+[eE][-+](?=\d)")

# The remaining patterns apply to the output of `mask_python_code`.
OPERAND = r"[^-+*/:()~|\s][^-+*/:()~|]*"
# One operand, in any number of brackets, followed by one or more exponents.
POWER = re.compile(
    rf"(?P<open>(?:\(\s*)*)(?P<base>{OPERAND})(?P<close>(?:\)\s*)*)(\*\*[-+\s]*{OPERAND})+"
)
UNBRACKETED_TERM = r"\s*[^\W\d][^-+()]*"
# 41 consecutive terms that are all added or all subtracted.
LONG_SUM = re.compile(rf"(?<=([-+]))(?:{UNBRACKETED_TERM}\1){{40}}{UNBRACKETED_TERM}(?=[-+])")


def quote_name(name: str) -> str:
    """Return the code that refers to the column `name`: the name itself, or ``Q('name')``."""
    # Python applies NFKC to identifiers, which would change a name such as "\u00b5g".
    is_valid = name.isidentifier() and not keyword.iskeyword(name) and is_normalized("NFKC", name)
    return name if is_valid else f"Q({name!r})"


def _transform_unquoted(text: str, transform: Callable[[str], str]) -> str:
    """Apply `transform` to each segment of `text` that is outside quotes."""
    segments = QUOTED.split(text)  # the quoted segments have the odd indices
    return "".join(
        segment if index % 2 else transform(segment) for index, segment in enumerate(segments)
    )


def _translate_backticks(match: re.Match[str]) -> str:
    """Return a match of `QUOTED` as Python code: a name in backticks refers to a column."""
    quoted = match[0]
    return quote_name(quoted[1:-1]) if quoted.startswith("`") else quoted


def split_sides(formula: str) -> tuple[str, str]:
    """Return the left and right sides of `formula`; the left is empty if there is no ``~``.

    R's backticks, ``^`` and ``as.factor()`` are translated to Python.
    """
    if not isinstance(formula, str):
        raise TypeError(f"formula must be a string such as 'y ~ x', not {type(formula).__name__}.")
    formula = " ".join(formula.splitlines())
    formula = QUOTED.sub(_translate_backticks, formula)
    formula = _transform_unquoted(formula, lambda segment: segment.replace("^", "**"))
    tilde_index = QUOTED.sub(lambda match: " " * len(match[0]), formula).find("~")
    left_side = formula[: max(tilde_index, 0)].strip()
    right_side = _transform_unquoted(formula[tilde_index + 1 :], partial(AS_FACTOR.sub, "factor("))
    return left_side, right_side


def substitute_dot(text: str, replacement: str) -> str:
    """Replace each unquoted `DOT` in `text` by `replacement`."""
    # Given as a function, the replacement is not searched for backslash escapes.
    return _transform_unquoted(text, lambda segment: DOT.sub(lambda _: replacement, segment))


def mask_python_code(right_side: str) -> str:
    """Replace quoted text and Python's brackets, with their contents, by underscores.

    The result has the same length, and every operator or bracket left in it is the formula's own:
    ``"(a + b):log(c + 1)"`` becomes ``"(a + b):log_______"``.
    """
    for pattern in (QUOTED, PYTHON_TOKEN):
        right_side = pattern.sub(lambda match: "_" * len(match[0]), right_side)
    characters = []
    python_depth = 0  # the number of open brackets that belong to Python code
    previous_two = "(("  # the last two characters that are not whitespace
    for character in right_side:
        # A bracket after an operator groups terms, except that an exponent is Python code.
        starts_operand = previous_two[-1] in "-+*/:(~|" and previous_two != "**"
        if python_depth or character in "[{" or (character == "(" and not starts_operand):
            python_depth += (character in "([{") - (character in ")]}")
            character = "_"
        characters.append(character)
        if not character.isspace():
            previous_two = previous_two[-1] + character
    return "".join(characters)


def count_open_brackets(masked_text: str, index: int) -> int:
    """Return the number of brackets open before `index` in the output of `mask_python_code`."""
    return masked_text.count("(", 0, index) - masked_text.count(")", 0, index)


def find_operands(right_side: str) -> Iterator[slice]:
    """Yield the span of each factor or number between the operators of `right_side`."""
    for operand in re.finditer(OPERAND, mask_python_code(right_side)):
        yield slice(operand.start(), operand.start() + len(operand[0].rstrip()))


class Subtraction(NamedTuple):
    """The spans of the two operands of a minus sign. `minuend` is empty for a leading sign."""

    minuend: slice
    subtrahend: slice


def find_subtractions(right_side: str) -> Iterator[Subtraction]:
    """Yield the subtractions in `right_side` at any depth of brackets, in evaluation order."""
    # For each open bracket: where its sum starts, and the minus sign before the current summand.
    stack: list[tuple[int, int | None]] = [(0, None)]
    for token in re.finditer(r"[-+()]|\Z", mask_python_code(right_side)):
        if token[0] == "(":
            stack.append((token.end(), None))
            continue
        sum_start, minus_index = stack[-1]
        if minus_index is not None:
            minuend_end = max(sum_start, len(right_side[:minus_index].rstrip("+ \t")))
            yield Subtraction(
                minuend=slice(sum_start, minuend_end),
                subtrahend=slice(minus_index + 1, token.start()),
            )
        stack[-1] = (sum_start, token.start() if token[0] == "-" else None)
        if token[0] == ")" and len(stack) > 1:
            stack.pop()


def wrap_powers(right_side: str) -> str:
    """Wrap each power of a variable in ``I()``, since patsy reduces ``x**2`` to ``x:x``, or x.

    The variable may be in brackets. A power of a sum or of a dot remains an interaction.
    """
    # From right to left, so that each insertion leaves the remaining spans valid.
    for power in reversed(list(POWER.finditer(mask_python_code(right_side)))):
        opening_indices = [
            index for index in range(*power.span("open")) if right_side[index] == "("
        ]
        closing_count = power["close"].count(")")
        if closing_count > len(opening_indices) or power["base"].strip() == ".":
            continue
        start = opening_indices[-closing_count] if closing_count else power.start("base")
        end = power.end()
        right_side = f"{right_side[:start]}I({right_side[start:end]}){right_side[end:]}"
    return right_side


def escape_operators(code: str) -> str:
    """Return `code` as one factor of a formula: in ``I()`` if it has the formula's operators."""
    return code if re.fullmatch(OPERAND, mask_python_code(code)) else f"I({code})"


def expand_without_intercept(right_side: str) -> list[TermCodes]:
    """Return the terms of a fragment of a right side, except the intercept. There may be none."""
    return [term for term in expand_terms(f"{right_side} + 1") if term]


def expand_terms(right_side: str) -> list[TermCodes]:
    """Return the terms that patsy finds in a right side, each as the codes of its factors."""
    try:
        description = patsy.ModelDesc.from_formula(_group_long_sums(right_side).strip())
    except patsy.PatsyError as error:
        raise ValueError(f"Cannot read the formula: {error}") from None
    if description.lhs_termlist or not description.rhs_termlist:
        raise ValueError(f"formula needs one '~', with at least one term after it: {right_side!r}.")
    return [tuple(factor.code for factor in term.factors) for term in description.rhs_termlist]


def _group_long_sums(right_side: str) -> str:
    """Put each `LONG_SUM` in brackets, since patsy exceeds the recursion limit near 500 terms."""
    masked_text = mask_python_code(right_side)
    characters = list(right_side)
    for long_sum in LONG_SUM.finditer(masked_text):
        for index in range(*long_sum.span()):
            if masked_text[index] == "-":  # - a - b becomes -(a + b)
                characters[index] = "+"
        characters[long_sum.start() - 1] += "("
        characters[long_sum.end() - 1] += ")"
    return "".join(characters)
