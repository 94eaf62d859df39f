"""The two uses of ``|``: lme4's random effects, ``(1 | g)``, and fixest's fixed effects."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pymode.formula.spelling import Spellings, canonicalize_code, canonicalize_term
from pymode.formula.syntax import (
    TermCodes,
    count_open_brackets,
    expand_terms,
    mask_python_code,
    wrap_powers,
)

# An internal formula function: like C(), but new data may have levels that were not fitted.
GROUPING_FUNCTION = "_group"


@dataclass(frozen=True)
class RandomEffectSpec:
    """A random intercept or a random slope.

    Attributes
    ----------
    group : str
        The code after the bar, such as ``"g"`` or ``"g:h"``.
    slope : str or None
        The code of the factor whose slope is random, or None for an intercept.
    has_baseline : bool
        Whether a categorical `slope` omits its first level. Otherwise each level has a slope.
    is_fixed_factor : bool
        Whether `group` is the code of a fixed effect, whose factor then supplies the levels.
    """

    group: str
    slope: str | None = None
    has_baseline: bool = True
    is_fixed_factor: bool = False

    @property
    def label(self) -> str:
        """The term in lme4's notation."""
        effect = f"0 + {self.slope}" if self.slope else "1"
        return f"({effect} | {self.group})"

    @cached_property
    def group_factors(self) -> TermCodes:
        """The code of each factor in `group`."""
        return expand_terms(f"0 + {self.group}")[0]

    @cached_property
    def grouping(self) -> str:
        """The code of the factor that supplies the levels."""
        if self.is_fixed_factor:
            return self.group
        return f"{GROUPING_FUNCTION}({_format_interaction(self.group_factors)})"

    @cached_property
    def key(self) -> tuple[frozenset[str], str]:
        """A value that is equal for all spellings of this effect."""
        return canonicalize_term(self.group_factors), canonicalize_code(self.slope or "")


def split_fixed_effects(right_side: str) -> tuple[str, str]:
    """Split `right_side` at a bar that is outside all brackets.

    Return the text of the other terms, and that of the fixed effects, which is empty if there is
    no such bar.
    """
    masked_text = mask_python_code(right_side)
    bar_indices = [
        bar.start()
        for bar in re.finditer(r"\|", masked_text)
        if not count_open_brackets(masked_text, bar.start())
    ]
    if len(bar_indices) > 1:
        raise ValueError(
            "A formula takes one bar outside brackets, as in 'y ~ x | firm + year', but "
            f"{right_side.strip()!r} has {len(bar_indices)}. For a logical or, write I(a | b)."
        )
    if not bar_indices:
        return right_side, ""

    bar_index = bar_indices[0]
    terms_text = right_side[:bar_index]
    fixed_text = right_side[bar_index + 1 :]
    masked_fixed_text = masked_text[bar_index + 1 :]
    has_empty_part = not terms_text.strip() or not fixed_text.strip()
    if has_empty_part or "|" in masked_fixed_text or "~" in masked_fixed_text:
        raise ValueError(
            f"Cannot read the fixed effects in {right_side.strip()!r}. Write the terms, then a "
            "bar, and then only categories: 'y ~ x | g + h'."
        )
    # fixest writes an interaction as g^h, which `split_sides` has translated to g**h.
    for power in re.finditer(r"\*\*", masked_fixed_text):
        fixed_text = f"{fixed_text[: power.start()]}: {fixed_text[power.end() :]}"
    return terms_text, fixed_text


def parse_fixed_effects(fixed_text: str) -> list[str]:
    """Return the code of a categorical factor for each term of the text after a bar."""
    terms = expand_terms(Spellings().unify_operands(fixed_text) or "1")
    codes = [_format_interaction(term) for term in terms if term]
    return [code if re.match(r"(C|factor)\(", code) else f"C({code})" for code in codes]


def extract_random_effects(
    right_side: str, known_effects: Mapping[str, RandomEffectSpec] | None = None
) -> tuple[str, dict[str, RandomEffectSpec]]:
    """Replace each random effect in `right_side` by a placeholder name that patsy can parse.

    Return the new text, and the effect of each placeholder. `known_effects` is that dict from an
    earlier call; its names are reused, and its entries are returned too.
    """
    effects_by_name = dict(known_effects or {})
    names_by_key = {effect.key: name for name, effect in effects_by_name.items()}
    while True:
        masked_text = mask_python_code(right_side)
        bar = re.search(r"\|\|?", masked_text)
        if bar is None:
            return right_side, effects_by_name
        start, end = _find_enclosing_brackets(masked_text, bar)
        effects = _parse_random_effects(
            terms_text=right_side[start + 1 : bar.start()],
            groups_text=right_side[bar.end() : end],
            label=right_side[start : end + 1],
        )
        for effect in effects:
            if effect.key not in names_by_key:
                name = f"_random{len(names_by_key)}"
                names_by_key[effect.key] = name
                effects_by_name[name] = effect
        placeholders = " + ".join(names_by_key[effect.key] for effect in effects)
        right_side = f"{right_side[:start]}({placeholders}){right_side[end + 1 :]}"


def _find_enclosing_brackets(masked_text: str, bar: re.Match[str]) -> tuple[int, int]:
    """Return the indices of the innermost pair of brackets around `bar`."""
    bar_depth = count_open_brackets(masked_text, bar.start())
    start = max(
        index for index in range(bar.start()) if count_open_brackets(masked_text, index) < bar_depth
    )
    closing_indices = (
        index
        for index in range(bar.end(), len(masked_text))
        if count_open_brackets(masked_text, index + 1) < bar_depth
    )
    end = next(closing_indices, None)
    if end is None or "|" in masked_text[bar.end() : end]:
        raise ValueError("Each random effect needs its own brackets, as in (1 + x | g).")
    return start, end


def _parse_random_effects(
    *, terms_text: str, groups_text: str, label: str
) -> list[RandomEffectSpec]:
    """Return an effect for each term and group of ``(terms | groups)``. Errors quote `label`."""
    terms = expand_terms(wrap_powers(terms_text))
    if any(len(term) > 1 for term in terms):
        raise ValueError(
            f"{label}: a random slope cannot be a crossing of factors. Write I(x * z), or make it "
            "a column."
        )
    has_intercept = () in terms
    effects = [
        RandomEffectSpec(
            group=":".join(group), slope=term[0] if term else None, has_baseline=has_intercept
        )
        for group in expand_terms(groups_text)
        for term in terms
        if group
    ]
    if not effects:
        raise ValueError(f"{label} needs a category after the bar, as in (1 | g).")
    return effects


def deduplicate_random_effects(effects: Sequence[RandomEffectSpec]) -> list[RandomEffectSpec]:
    """Return each effect once. A slope has no baseline if its group has no intercept."""
    groups_with_intercept = {effect.group for effect in effects if not effect.slope}
    effects_by_key = {effect.key: effect for effect in effects}
    return [
        effect if effect.group in groups_with_intercept else replace(effect, has_baseline=False)
        for effect in effects_by_key.values()
    ]


def format_random_effects(effects: Sequence[RandomEffectSpec]) -> list[str]:
    """Return lme4's terms, with each intercept in one term with the slopes that have a baseline."""
    effects = deduplicate_random_effects(effects)
    terms = []
    for effect in effects:
        if not effect.has_baseline:
            terms.append(effect.label)
            continue
        slopes = [
            other.slope
            for other in effects
            if other.group == effect.group and other.has_baseline and other.slope
        ]
        terms.append(f"({' + '.join(['1', *slopes])} | {effect.group})")
    return list(dict.fromkeys(terms))


def _format_interaction(codes: TermCodes) -> str:
    """Return the code of one factor that has a level for each combination of `codes`."""
    return f"interaction({', '.join(codes)})" if len(codes) > 1 else codes[0]
