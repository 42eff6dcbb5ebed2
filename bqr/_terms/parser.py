"""Parsing a formula into a response and terms.

Python's own parser builds the tree, and only the shapes listed here are accepted from it.
"""

import ast
from collections.abc import Callable
from typing import Any

from bqr._data.censoring import SPELLINGS, Censoring
from bqr._data.expressions import Factor
from bqr._errors import unknown
from bqr._terms.expression_parser import ExpressionParser
from bqr._terms.formula import (
    DIRECTIONS,
    AutoSpec,
    Formula,
    GPSpec,
    GroupSpec,
    LinearSpec,
    OffsetSpec,
    TermSpec,
)
from bqr._terms.kernels import KERNELS
from bqr._terms.tokens import as_python, find_dot

_GP_OPTIONS = [
    "kernel",
    "lengthscale",
    "amplitude",
    "period",
    "by",
    "basis",
    "shared",
    "adaptive",
    "monotone",
]
_EXAMPLE = "such as 'y ~ gp(x)'"
MOST_TERMS = 2000


def parse(text: str) -> Formula:
    """Parse a formula, or raise an error that says what is wrong with it."""
    if not isinstance(text, str):
        raise TypeError(f"The formula must be a string, {_EXAMPLE}; got {type(text).__name__}.")
    dot = find_dot(text)
    written = text if dot is None else f"{dot.response} ~ {' + '.join(dot.written) or 1}"
    sides, names = as_python(written)
    parser = _TermParser(text, names)
    if len(sides) != 2 or not all(sides):
        raise ValueError(f"A formula is a response, '~' and terms, {_EXAMPLE}; got {text!r}.")
    try:
        left, right = (ast.parse(side, mode="eval").body for side in sides)
        (response, censoring), terms = parser.response(left), parser.terms(right)
    except (SyntaxError, OverflowError):
        raise parser.error(
            "Name each column, join terms with +, check the brackets, and put `backticks` round "
            "a name with spaces or signs."
        ) from None
    except (RecursionError, MemoryError):
        raise parser.error(f"It is nested too deeply, or has over {MOST_TERMS:,} terms.") from None
    terms = parser.without_repeats([LinearSpec(()), *terms])
    outcome = set(response.expression.columns())
    for term in terms:
        if any(outcome <= set(factor.expression.columns()) for factor in term.factors):
            raise parser.error(f"The response {response.name!r} cannot also be an input.")
    parser.check_monotone(terms)
    offsets = tuple(term.factor for term in terms if isinstance(term, OffsetSpec))
    others = tuple(term for term in terms if not isinstance(term, OffsetSpec))
    return Formula(text, response, others, censoring, offsets, dot)


class _TermParser(ExpressionParser):
    """Reads the response and the terms from the tree of a formula."""

    def without_repeats(self, terms: list[TermSpec]) -> list[TermSpec]:
        """Keep the first of terms that mean the same, and merge the group terms of one grouping."""
        unique: dict[Any, Any] = {}
        for term in terms:
            match term:
                case GroupSpec(grouping):
                    key = "|", frozenset(grouping)
                    unique[key] = self.merged(unique.get(key, term), term)
                case AutoSpec(inputs, periods):
                    unique.setdefault(("auto", frozenset(zip(inputs, periods, strict=True))), term)
                case LinearSpec(factors):
                    unique.setdefault(frozenset(factors), term)
                case _:
                    unique.setdefault(term, term)
        for term in terms:
            # z:gp(x) includes the constant part of z's coefficient, so it replaces the term z.
            if isinstance(term, GPSpec) and term.multipliers:
                unique.pop(frozenset(term.multipliers), None)
        return list(unique.values())

    def check_count(self, terms: int) -> None:
        if terms > MOST_TERMS:
            raise self.error(f"It has more terms than the limit of {MOST_TERMS:,}. Use fewer.")

    def check_monotone(self, terms: list[TermSpec]) -> None:
        """Refuse a term that could undo a monotone one. A group may depart from the population."""
        for term in (t for t in terms if isinstance(t, GPSpec) and t.monotone):
            own = set(term.inputs[0].expression.columns())
            for other in terms:
                if other is term or isinstance(other, GroupSpec):
                    continue
                if any(own & set(factor.expression.columns()) for factor in other.factors):
                    raise self.error(
                        f"{term.name} is monotone, but another term also reads its input, and "
                        f"could undo that. Leave that term out. For a curve in each group, use by=."
                    )

    def response(self, node: ast.expr) -> tuple[Factor, Censoring | None]:
        """Read the left side: an expression, or a function that states censoring."""
        match node:
            case ast.Call(ast.Name(name), arguments, keywords) if self.names[name] in SPELLINGS:
                kind = self.names[name]
                if len(arguments) != 2 or keywords:
                    raise self.error(f"{kind}() takes two columns, as in {SPELLINGS[kind]}.")
                first, second = map(self.expression, arguments)
                return Factor(first), Censoring(kind, second)
        return Factor(self.expression(node)), None

    def terms(self, node: ast.expr) -> list[TermSpec]:
        """Read a sum of terms."""
        # A loop, since a long sum is deeper than Python's recursion limit.
        summands = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            summands.append(node.right)
            node = node.left
        terms = [term for part in [node, *reversed(summands)] for term in self.summand(part)]
        self.check_count(len(terms))
        return terms

    def summand(self, node: ast.expr) -> list[TermSpec]:
        """Read one part of a sum, which may expand to several terms, as ``a * b`` does."""
        match node:
            case ast.Constant(1):
                return []
            case ast.Constant(0) | ast.BinOp(op=ast.Sub()) | ast.UnaryOp(ast.USub()):
                raise self.error(
                    "Every model has an intercept, and terms cannot be removed, except from a '.'. "
                    "For a difference, write I(a - b); for a name with a hyphen, `a-b`."
                )
            case ast.BinOp(op=ast.Add()):
                return self.terms(node)
            case ast.BinOp(ast.Constant(), ast.Mult()) | ast.BinOp(_, ast.Mult(), ast.Constant()):
                raise self.error("Put arithmetic inside I(), as in I(2 * x).")
            case ast.BinOp(left, ast.Mult(), right):
                first, second = self.terms(left), self.terms(right)
                return first + second + self.products(first, second)
            case ast.BinOp(left, ast.Pow(), ast.UnaryOp(ast.UAdd(), right)):
                # This is a:b, which `as_python` writes as a**+b.
                return self.products(self.terms(left), self.terms(right))
            case ast.BinOp(left, ast.BitOr(), right):
                return [*(self.group(left, grouping) for grouping in self.groupings(right))]
            case ast.BinOp():
                raise self.error("Put arithmetic inside I(), as in I(x**2).")
            case ast.Call(ast.Name(name)) if self.names[name] == "gp":
                spec = self.gp(node)
                # Each level needs its own height, so that its curve can be centred.
                return [LinearSpec((spec.by,)), spec] if spec.by else [spec]
            case ast.Call(ast.Name(name)) if self.names[name] == "auto":
                return [self.auto(node)]
            case ast.Call(ast.Name(name), [argument], []) if self.names[name] == "offset":
                return [OffsetSpec(Factor(self.expression(argument)))]
        return [LinearSpec((self.factor(node),))]

    def groupings(self, node: ast.expr) -> list[tuple[Factor, ...]]:
        """Read the right side of a ``|``. The nesting ``a/b`` gives two groupings, a and a:b."""
        match node:
            case ast.Name():
                return [(Factor(self.expression(node), True),)]
            case ast.BinOp(left, ast.Div(), right):
                outer, inner = self.groupings(left), self.groupings(right)
                return outer + [tuple(dict.fromkeys(outer[-1] + part)) for part in inner]
            case ast.BinOp(left, ast.Pow(), ast.UnaryOp(ast.UAdd(), right)):
                return [tuple(dict.fromkeys(self.groupings(left)[-1] + self.groupings(right)[-1]))]
        raise self.error(
            "A group term is in brackets, and names its columns: (1 | g), (x | g) or "
            "(1 | school/room)."
        )

    def group(self, node: ast.expr, grouping: tuple[Factor, ...]) -> GroupSpec:
        """Read the left side of a ``|``: the slopes and the curve that each group has."""
        spec = GroupSpec(grouping)
        for term in self.terms(node):
            match term:
                case LinearSpec([Factor(_, False) as x]):
                    spec = self.merged(spec, GroupSpec(grouping, (x,)))
                case GPSpec(
                    inputs=[_], by=None, multipliers=(), adaptive=None | False, monotone=None
                ):
                    spec = self.merged(spec, GroupSpec(grouping, (), term))
                case _:
                    raise self.error(
                        "A group can have slopes in numbers, and a plain gp() of one input, as in "
                        "(z + gp(x) | g). For a product write I(a * b), and for a category "
                        "(1 | g/category)."
                    )
        return spec

    def merged(self, a: GroupSpec, b: GroupSpec) -> GroupSpec:
        """Join two group terms that have the same grouping."""
        if a.curve and b.curve and a.curve != b.curve:
            raise self.error("The groups of one column can have only one gp(). Leave one out.")
        return GroupSpec(a.grouping, tuple(dict.fromkeys(a.slopes + b.slopes)), a.curve or b.curve)

    def products(self, left: list[TermSpec], right: list[TermSpec]) -> list[TermSpec]:
        """Cross each term on the left of a ``:`` with each on the right."""
        self.check_count(len(left) * len(right))
        pairs = [(a, b) for a in left for b in right]
        if not pairs:
            raise self.error("The intercept cannot interact. Leave it out of the product.")
        return [self.product(a, b) for a, b in pairs]

    def product(self, a: TermSpec, b: TermSpec) -> TermSpec:
        match (b, a) if isinstance(a, GPSpec) else (a, b):
            case LinearSpec(), LinearSpec():
                return LinearSpec(tuple(dict.fromkeys(a.factors + b.factors)))
            case LinearSpec([Factor(_, False) as z]), GPSpec(
                by=None, multipliers=(), monotone=None
            ) as curve:
                return curve._replace(multipliers=(z,))
        raise self.error(
            "Linear terms can interact, and one number can multiply a gp() that has no by= or "
            "monotone=, as in z:gp(x). Otherwise write gp(x, by=g) or gp(a, b)."
        )

    def gp(self, call: ast.Call) -> GPSpec:
        """Read a ``gp()``, and check its options as far as that needs no data."""
        inputs = tuple(Factor(self.expression(argument)) for argument in call.args)
        if not inputs or len(set(inputs)) < len(inputs):
            raise self.error("gp() needs one or more different inputs, as in gp(x) or gp(a, b).")
        options: dict[str, Any] = {}
        for keyword in call.keywords:
            option = self.names.get(keyword.arg or "", "**")
            if option not in _GP_OPTIONS:
                raise unknown("gp() option", option, _GP_OPTIONS)
            if option in options:
                raise self.error(f"gp() is given {option}= twice.")
            read: Callable[[ast.expr], Any] = self.level_factor if option == "by" else self.literal
            options[option] = read(keyword.value)
        spec = GPSpec(inputs, **options)
        if spec.kernel not in KERNELS:
            raise unknown("kernel", spec.kernel, KERNELS)
        if spec.basis not in ("auto", "exact") and not (type(spec.basis) is int and spec.basis > 3):
            raise ValueError(
                f"Unknown basis {spec.basis!r}. Choose 'auto', 'exact', or a size of at least 4."
            )
        for option in ("shared", "adaptive"):
            if not isinstance(options.get(option, False), bool):
                raise self.error(f"{option}= is True or False.")
        if spec.adaptive and not spec.can_adapt:
            raise self.error(
                "Only a gp() of one input, with no period= or lengthscale=, can be adaptive."
            )
        if spec.monotone is not None and spec.monotone not in DIRECTIONS:
            raise unknown("value of monotone", spec.monotone, DIRECTIONS)
        if spec.monotone and (len(inputs) > 1 or spec.period is not None):
            raise self.error("Only a gp() of one input, with no period=, can be monotone.")
        if spec.period is not None and len(inputs) > 1:
            raise self.error("A periodic gp() takes one input. Add the others as separate terms.")
        return spec

    def auto(self, call: ast.Call) -> AutoSpec:
        """Read an ``auto()``."""
        inputs = tuple(map(self.factor, call.args))
        periods: tuple[Any, ...] = (None,) * len(inputs)
        for keyword in call.keywords:
            if (option := self.names.get(keyword.arg or "", "**")) != "period":
                raise unknown("auto() option", option, ["period"])
            given = self.literal(keyword.value)
            periods = given if isinstance(given, tuple) else (given,)
        if len(periods) != len(inputs) or len(call.keywords) > 1:
            raise self.error(
                "period= has a value for each input, as in auto(t, x, period=(7, None))."
            )
        if len(inputs) not in (1, 2) or len(set(zip(inputs, periods, strict=True))) < len(inputs):
            raise self.error("auto() takes one input or two different ones, as in auto(a, b).")
        return AutoSpec(inputs, periods)
