"""R's ``update``: a change with dots, applied to the terms of a parsed formula."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from pymode.formula.grouping_terms import (
    RandomEffectSpec,
    extract_random_effects,
    format_random_effects,
    parse_fixed_effects,
    split_fixed_effects,
)
from pymode.formula.parsed_formula import Formula, format_term, has_main_effect, parse_offset
from pymode.formula.parser import require_removable_offsets
from pymode.formula.spelling import (
    CATEGORICAL_FUNCTIONS,
    Spellings,
    canonicalize_code,
    canonicalize_term,
    match_call,
    parse_expression,
    unwrap_calls,
)
from pymode.formula.syntax import (
    TermCodes,
    expand_terms,
    expand_without_intercept,
    find_operands,
    find_subtractions,
    split_sides,
    substitute_dot,
    wrap_powers,
)

EMPTY_SUM = "_empty"  # placeholder factor: patsy has no syntax for a sum of no terms


def update_formula(old: Formula, change: str) -> str:
    """Return the text of `change`, with each dot replaced by the same part of `old`.

    Offsets and random effects in a dot are kept but never crossed. If `change` has no bar, the
    fixed effects of `old` are kept.
    """
    left_change, right_change = split_sides(change)
    terms_change, fixed_change = split_fixed_effects(right_change)
    fixed_terms = _apply_change(
        fixed_change or ".",
        dot_terms=[(code,) for code in old.absorbed],
        uncrossed_terms=[],
        resolve_alias=partial(_resolve_fixed_effect, old),
        description=f"fixed effects of {old.text}",
    )
    absorbed = parse_fixed_effects(" + ".join(map(":".join, fixed_terms)))
    response = _update_response(old.response, left_change)
    right_side = _update_right_side(old, terms_change, absorbed)
    text = f"{response} ~ {right_side}"
    return f"{text} | {' + '.join(absorbed)}" if absorbed else text


def _update_response(response: str, change: str) -> str:
    """Return the new left side, in which a dot in `change` stands for `response`."""
    if change in ("", "."):
        return response
    if not _has_dot(change):
        return change
    code = substitute_dot(change, f"({response})")
    node = parse_expression(code)
    return code if node is None else ast.unparse(node)  # unparse drops redundant brackets


def _update_right_side(old: Formula, change: str, absorbed: Sequence[str]) -> str:
    """Return the new terms before any bar. `absorbed` has the codes of the new fixed effects."""
    spellings = Spellings()
    # Formula.text is the only record of the order of terms of different kinds.
    _, old_right_side = split_sides(old.text)
    old_terms_text, _ = split_fixed_effects(old_right_side)
    old_terms_text, old_effects = extract_random_effects(spellings.unify_operands(old_terms_text))
    change, effects = extract_random_effects(
        spellings.unify_operands(change), known_effects=old_effects
    )
    change = spellings.unify_operands(wrap_powers(change))
    old_terms = expand_terms(old_terms_text)
    uncrossed_terms = [
        term for term in old_terms if term and (term[0] in effects or parse_offset(term[0]))
    ]
    terms = _apply_change(
        change,
        dot_terms=[term for term in old_terms if term and term not in uncrossed_terms],
        uncrossed_terms=uncrossed_terms,
        resolve_alias=partial(_resolve_smooth, old, effects),
        description=f"terms of {old.text}",
        effects=effects,
    )
    if _has_dot(change):
        _require_main_effects(old, old_terms, [*terms, *((code,) for code in absorbed)])

    new_effects = []
    summands = []
    for term in terms:
        if len(term) == 1 and term[0] in effects:
            new_effects.append(effects[term[0]])
        else:
            summands.append(format_term(term, effects))
    text = " + ".join(summands + format_random_effects(new_effects)) or "1"
    has_intercept = _update_intercept(change, default=() in old_terms or not _has_dot(change))
    return text if has_intercept else f"{text} - 1"


def _apply_change(
    change: str,
    *,
    dot_terms: list[TermCodes],
    uncrossed_terms: list[TermCodes],
    resolve_alias: Callable[[TermCodes], TermCodes],
    description: str,
    effects: Mapping[str, RandomEffectSpec] | None = None,
) -> list[TermCodes]:
    """Return the terms of `change` without the intercept; raise if a subtraction has no effect.

    Parameters
    ----------
    dot_terms
        The terms that a dot stands for in the formula's algebra.
    uncrossed_terms
        The terms that a dot adds to the result unless they are subtracted.
    resolve_alias
        Maps a subtracted term to the term of the old formula that it names.
    description, effects
        For error messages: the old terms, and the random effect of each placeholder.
    """
    if not change.strip():
        raise ValueError("formula needs a right side, as in '. ~ . + z'.")
    if not _has_dot(change):
        uncrossed_terms = []
    text = substitute_dot(change, _format_sum(dot_terms))
    # Replace each subtraction by its result, so that one that removes nothing can be reported.
    while subtraction := next(find_subtractions(text), None):
        minuend_terms = _expand_sum(text[subtraction.minuend])
        subtrahend_terms = _expand_sum(text[subtraction.subtrahend])
        available_terms = minuend_terms + uncrossed_terms
        require_removable_offsets(subtrahend_terms, available_terms)
        available_keys = set(map(canonicalize_term, available_terms))
        resolved_terms = [
            term if canonicalize_term(term) in available_keys else resolve_alias(term)
            for term in subtrahend_terms
        ]
        removed_keys = set(map(canonicalize_term, resolved_terms))
        if removed_keys and removed_keys.isdisjoint(available_keys):
            labels = " + ".join(format_term(term, effects or {}) for term in subtrahend_terms)
            raise ValueError(f"Cannot remove {labels}, which is not among the {description}.")
        uncrossed_terms = _remove_terms(uncrossed_terms, removed_keys)
        difference = _format_sum(_remove_terms(minuend_terms, removed_keys))
        text = text[: subtraction.minuend.start] + difference + text[subtraction.subtrahend.stop :]
    return list(dict.fromkeys(_expand_sum(text) + uncrossed_terms))


def _update_intercept(change: str, default: bool) -> bool:
    """Return whether there is an intercept: as in R, the last 0 or 1 at any depth decides."""
    has_intercept = default
    subtrahends = [subtraction.subtrahend for subtraction in find_subtractions(change)]
    for span in find_operands(change):
        if change[span] in ("0", "1") and not change[: span.start].rstrip().endswith("**"):
            minus_count = sum(other.start <= span.start < other.stop for other in subtrahends)
            is_added = minus_count % 2 == 0
            has_intercept = is_added if change[span] == "1" else not is_added
    return has_intercept


def _resolve_smooth(
    old: Formula, effects: Mapping[str, RandomEffectSpec], term: TermCodes
) -> TermCodes:
    """Resolve a smooth's label, which omits its options, and mgcv's ``s(g, bs="re")``."""
    for smooth in old.smooths:
        if canonicalize_term(term) == canonicalize_term([smooth.label]):
            return (smooth.format_code(smooth.options),)
    call = match_call(term[0], ["s"]) if len(term) == 1 else None
    options = {option.arg: ast.unparse(option.value) for option in call.keywords} if call else {}
    if call and options.pop("bs", None) == "'re'":
        variables = canonicalize_term([*map(ast.unparse, call.args), *options.values()])
        # Intercepts first: s(g, h, bs="re") of two factors is (1 | g:h), not (0 + h | g).
        for name, effect in sorted(effects.items(), key=lambda item: bool(item[1].slope)):
            if variables == canonicalize_term(filter(None, [*effect.group_factors, effect.slope])):
                return (name,)
    return term


def _resolve_fixed_effect(old: Formula, term: TermCodes) -> TermCodes:
    """Resolve g to ``C(g)``, and ``g^h`` in either order to ``C(interaction(g, h))``."""

    def get_variables(code: str) -> frozenset[str]:
        code = unwrap_calls(code, CATEGORICAL_FUNCTIONS)
        call = match_call(code, ["interaction"])
        return canonicalize_term(map(ast.unparse, call.args) if call else [code])

    variables = frozenset[str]().union(*map(get_variables, term))
    return next(((code,) for code in old.absorbed if get_variables(code) == variables), term)


def _require_main_effects(
    old: Formula, old_terms: Sequence[TermCodes], new_terms: Sequence[TermCodes]
) -> None:
    """Raise if the main effect of a ``by=`` is removed, since parsing would add it again."""
    new_codes = {canonicalize_code(code) for term in new_terms for code in term}
    for smooth in old.smooths:
        if not smooth.by or canonicalize_code(smooth.format_code(smooth.options)) not in new_codes:
            continue
        if has_main_effect(old_terms, smooth.by) and not has_main_effect(new_terms, smooth.by):
            raise ValueError(
                f"Cannot remove {smooth.by}: {smooth.label} requires the main effect of its by=. "
                "Remove that term too."
            )


def _has_dot(text: str) -> bool:
    return substitute_dot(text, "") != text


def _remove_terms(terms: list[TermCodes], keys: set[frozenset[str]]) -> list[TermCodes]:
    return [term for term in terms if canonicalize_term(term) not in keys]


def _expand_sum(text: str) -> list[TermCodes]:
    """Return the terms of `text`, without the intercept and the placeholder `EMPTY_SUM`."""
    terms = expand_without_intercept(text)
    terms = [tuple(code for code in term if code != EMPTY_SUM) for term in terms]
    return [term for term in terms if term]


def _format_sum(terms: Sequence[TermCodes]) -> str:
    """Return the sum of `terms` in brackets; the inverse of `_expand_sum`."""
    return f"({' + '.join(map(':'.join, terms)) or EMPTY_SUM})"
