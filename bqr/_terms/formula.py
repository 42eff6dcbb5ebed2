"""Parsing a formula into a response and terms.

Python's own parser builds the tree, and only the shapes listed here are accepted from it.
"""

import ast
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from bqr._data.censoring import SPELLINGS, Censoring
from bqr._data.expressions import FUNCTIONS, PLAIN_NAME, Expression, Factor
from bqr._errors import unknown
from bqr._terms.kernels import KERNELS

_TOKEN = re.compile(
    r"""(?P<literal>"[^"]*"|'[^']*'|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?:True|False|None)\b)"""
    rf"|`(?P<quoted>(?:[^`]|``)+)`|(?P<name>{PLAIN_NAME})|(?P<other>.)",
    re.DOTALL,
)
# ":" must bind tighter than "*", as "**" does, so a real power is spelt "^" or "**" and a colon
# is told from it by the plus sign that follows.
_SPELLINGS = {":": "**+", "^": "**", "\n": " ", "\r": " ", "#": "?", "\0": "?"}
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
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
DIRECTIONS = {"increasing": 1, "decreasing": -1}
_EXAMPLE = "such as 'y ~ gp(x)'"
MOST_TERMS = 2000


class LinearSpec(NamedTuple):
    """A product of numbers and categories. With no factors, it is the intercept."""

    factors: tuple[Factor, ...]


class GPSpec(NamedTuple):
    """``gp(...)``, with its options in the user's units, times any `multipliers`."""

    inputs: tuple[Factor, ...]
    kernel: str = "matern52"
    lengthscale: Any = None
    amplitude: Any = None
    period: Any = None
    by: Factor | None = None
    basis: str | int = "auto"
    shared: bool = False
    adaptive: bool | None = None
    monotone: str | None = None
    multipliers: tuple[Factor, ...] = ()

    @property
    def factors(self) -> tuple[Factor, ...]:
        """Every factor that the term reads."""
        return self.inputs + ((self.by,) if self.by else ()) + self.multipliers

    @property
    def can_adapt(self) -> bool:
        """Whether its lengthscale could vary along its input."""
        return len(self.inputs) == 1 and self.period is None and self.lengthscale is None

    @property
    def name(self) -> str:
        """The name that users see."""
        parts = [factor.name for factor in self.inputs]
        if self.period is not None:
            parts.append(f"period={self.period}")
        if self.by:
            parts.append(f"by={self.by.name}")
        return ":".join([*(factor.name for factor in self.multipliers), f"gp({', '.join(parts)})"])


class GroupSpec(NamedTuple):
    """``(... | g)``: for each group a height, some slopes, and perhaps a curve."""

    grouping: tuple[Factor, ...]
    slopes: tuple[Factor, ...] = ()
    curve: GPSpec | None = None

    @property
    def factors(self) -> tuple[Factor, ...]:
        """Every factor that the term reads."""
        return self.slopes + (self.curve.inputs if self.curve else ()) + self.grouping


class OffsetSpec(NamedTuple):
    """``offset(x)``: a number that is added to the other terms, with no coefficient."""

    factor: Factor

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The one factor that it reads."""
        return (self.factor,)


class AutoSpec(NamedTuple):
    """``auto(a)`` or ``auto(a, b)``, with a period or None for each input.

    `is_found` says that it comes from the ``.``.
    """

    inputs: tuple[Factor, ...]
    periods: tuple[Any, ...]
    is_found: bool = False

    @property
    def factors(self) -> tuple[Factor, ...]:
        """The inputs."""
        return tuple(dict.fromkeys(self.inputs))


TermSpec = LinearSpec | GroupSpec | GPSpec | OffsetSpec | AutoSpec


class Dot(NamedTuple):
    """A formula with a ``.``, as the text of its `response` and of the terms `written` beside that.

    `removed` names the columns that are subtracted, and `note` says which others are left out.
    """

    response: str
    written: tuple[str, ...]
    removed: tuple[str, ...]
    note: str = ""


class Formula(NamedTuple):
    """A parsed formula. With `censoring`, `response` is the first argument of its function."""

    text: str
    response: Factor
    terms: tuple[TermSpec, ...]
    censoring: Censoring | None = None
    offsets: tuple[Factor, ...] = ()
    dot: Dot | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether it has a ``.`` or an ``auto()``."""
        return self.dot is not None or any(isinstance(term, AutoSpec) for term in self.terms)

    @property
    def inputs(self) -> dict[Factor, bool]:
        """Each factor that the terms read, and whether one of them needs it to be a number."""
        curves = [term for term in self.terms if isinstance(term, GPSpec)]
        numeric = {factor for term in curves for factor in term.inputs + term.multipliers}
        groups = [term for term in self.terms if isinstance(term, GroupSpec)]
        numeric |= {f for term in groups for f in term.factors if f not in term.grouping}
        for term in (term for term in self.terms if isinstance(term, AutoSpec)):
            numeric |= {f for f, p in zip(term.inputs, term.periods, strict=True) if p is not None}
        read = {factor: factor in numeric for term in self.terms for factor in term.factors}
        return read | dict.fromkeys(self.offsets, True)


def parse(text: str) -> Formula:
    """Parse a formula, or raise an error that says what is wrong with it."""
    if not isinstance(text, str):
        raise TypeError(f"The formula must be a string, {_EXAMPLE}; got {type(text).__name__}.")
    parser = _Parser(text)
    dot = parser.dot()
    written = text if dot is None else f"{dot.response} ~ {' + '.join(dot.written) or 1}"
    sides = _TOKEN.sub(parser.translate, written).split("\0")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise ValueError(f"A formula is a response, '~' and terms, {_EXAMPLE}; got {text!r}.")
    try:
        left, right = (ast.parse(side.strip(), mode="eval").body for side in sides)
        (response, censoring), terms = parser.response(left), parser.terms(right)
    except (SyntaxError, OverflowError):
        raise parser.error(
            "Name each column, join terms with +, check the brackets, and put `backticks` round "
            "a name with spaces or signs."
        ) from None
    except (RecursionError, MemoryError):
        raise parser.error(f"It is nested too deeply, or has over {MOST_TERMS:,} terms.") from None
    unique: dict[Any, Any] = {}
    for term in [LinearSpec(()), *terms]:
        if isinstance(term, GroupSpec):
            key = "|", frozenset(term.grouping)
            unique[key] = parser.merged(unique.get(key, term), term)
        elif isinstance(term, AutoSpec):
            unique.setdefault(("auto", frozenset(zip(*term[:2], strict=True))), term)
        else:
            unique.setdefault(
                frozenset(term.factors) if isinstance(term, LinearSpec) else term, term
            )
    for term in terms:
        # A coefficient that varies includes its own constant part.
        if isinstance(term, GPSpec) and term.multipliers:
            unique.pop(frozenset(term.multipliers), None)
    outcome = set(response.expression.columns())
    for term in unique.values():
        if any(outcome <= set(factor.expression.columns()) for factor in term.factors):
            raise parser.error(f"The response {response.name!r} cannot also be an input.")
    parser.check_monotone(list(unique.values()))
    offsets = tuple(term.factor for term in unique.values() if isinstance(term, OffsetSpec))
    others = tuple(term for term in unique.values() if not isinstance(term, OffsetSpec))
    return Formula(text, response, others, censoring, offsets, dot)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.names: dict[str, str] = {}

    def translate(self, token: re.Match[str]) -> str:
        """Swap each name for a placeholder, so that keywords and odd names are plain columns."""
        if name := _name(token):
            placeholder = f"n{len(self.names)}"
            self.names[placeholder] = name
            return f" {placeholder} "
        return "\0" if token[0] == "~" else _SPELLINGS.get(token[0], token[0])

    def dot(self) -> Dot | None:
        """Split the terms at the signs outside brackets, if one of them is a ``.``."""
        tokens = list(_TOKEN.finditer(self.text))
        tilde = next((token for token in tokens if token[0] == "~"), None)
        after = [token for token in tokens if tilde and token.start() > tilde.start()]
        if tilde is None or not any(token[0] == "." for token in after):
            return None
        depth, pieces = 0, [("+", list[re.Match[str]]())]
        for token in after:
            depth += (token[0] in "([") - (token[0] in ")]")
            if token[0] in ("+", "-") and not depth:
                pieces.append((token[0], []))
            else:
                pieces[-1][1].append(token)
        written, removed = [], []
        for sign, own in pieces:
            text, names = (
                "".join(token[0] for token in own).strip(),
                list(filter(None, map(_name, own))),
            )
            marks = "".join("n" if _name(token) else token[0].strip() for token in own)
            if sign == "-" and re.fullmatch(r"n|\(n(\+n)*\)", marks):
                removed += names
            elif sign == "-" or not text or (text != "." and any(t[0] == "." for t in own)):
                raise self.error(
                    "A '.' is a term of its own, from which columns can be subtracted, as in "
                    "'y ~ gp(age) + . - id'. It finds interactions by itself."
                )
            elif text != ".":
                written.append(text)
        return Dot(self.text[: tilde.start()].strip(), tuple(written), tuple(removed))

    def error(self, remedy: str) -> ValueError:
        shown = self.text if len(self.text) < 200 else f"{self.text[:200]}…"
        return ValueError(f"Cannot read the formula {shown!r}. {remedy}")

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
        match node:
            case ast.Call(ast.Name(name), arguments, keywords) if self.names[name] in SPELLINGS:
                kind = self.names[name]
                if len(arguments) != 2 or keywords:
                    raise self.error(f"{kind}() takes two columns, as in {SPELLINGS[kind]}.")
                first, second = map(self.expression, arguments)
                return Factor(first), Censoring(kind, second)
        return Factor(self.expression(node)), None

    def terms(self, node: ast.expr) -> list[TermSpec]:
        # A loop, since a long sum is deeper than Python's recursion limit.
        summands = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            summands.append(node.right)
            node = node.left
        terms = [term for part in [node, *reversed(summands)] for term in self.summand(part)]
        self.check_count(len(terms))
        return terms

    def summand(self, node: ast.expr) -> list[TermSpec]:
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
        if a.curve and b.curve and a.curve != b.curve:
            raise self.error("The groups of one column can have only one gp(). Leave one out.")
        return GroupSpec(a.grouping, tuple(dict.fromkeys(a.slopes + b.slopes)), a.curve or b.curve)

    def products(self, left: list[TermSpec], right: list[TermSpec]) -> list[TermSpec]:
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

    def factor(self, node: ast.expr) -> Factor:
        match node:
            case ast.Call(ast.Name(name), [ast.Name() as column], []) if self.names[name] == "C":
                return Factor(self.expression(column), True)
        return Factor(self.expression(node))

    def expression(self, node: ast.expr) -> Expression:
        expression = self.operand(node)
        if not isinstance(expression, Expression) or not expression.columns():
            raise self.error("Each term must name a column. Put `backticks` round odd names.")
        return expression

    def operand(self, node: ast.expr) -> Expression | float:
        match node:
            case ast.Name(name):
                return Expression(self.names[name])
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.UnaryOp(ast.USub(), inner):
                value = self.operand(inner)
                if isinstance(value, float):
                    return -value
                return Expression(f"-{_bracketed(value)}", "-", (0.0, value))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                sign, parts = _OPERATORS[type(op)], (self.operand(left), self.operand(right))
                return Expression(f" {sign} ".join(map(_bracketed, parts)), sign, parts)
            case ast.Call(ast.Name(name), arguments, keywords):
                function = self.names[name]
                if function in ("gp", "auto", "C", "offset"):
                    raise self.error(f"{function}() cannot be used this way.")
                if function in SPELLINGS:
                    raise self.error(
                        f"{function}() must be the whole response. Put a transform inside it, as "
                        f"in Surv(log(time), event)."
                    )
                if function not in FUNCTIONS:
                    raise unknown("function", function, ["gp", "auto", "C", "offset", *FUNCTIONS])
                if len(arguments) != 1 or keywords:
                    raise self.error(f"{function}() takes one argument.")
                argument = self.expression(arguments[0])
                return Expression(f"{function}({argument.text})", function, (argument,))
        raise self.error("It may hold only columns, numbers, arithmetic and the listed functions.")

    def gp(self, call: ast.Call) -> GPSpec:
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

    def level_factor(self, node: ast.expr) -> Factor:
        match node:
            case ast.Constant(str() as column):
                return Factor(Expression(column), True)
        factor = self.factor(node)
        if factor.expression.operation:
            raise self.error("by= takes the name of a column.")
        return Factor(factor.expression, True)

    def literal(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self.names[name]
            case ast.Constant(value):
                return value
            case ast.List(items) | ast.Tuple(items):
                return tuple(self.literal(item) for item in items)
        number = self.operand(node)
        if isinstance(number, Expression) and number.columns():
            raise self.error("An option of gp() is a number, a list of numbers or a quoted word.")
        return number if isinstance(number, float) else float(number.evaluate(None))  # type: ignore[arg-type]


def _name(token: re.Match[str]) -> str:
    """Return the column that a token names, or nothing."""
    return token["name"] or (token["quoted"] or "").replace("``", "`")


def _bracketed(part: Expression | float) -> str:
    if isinstance(part, float):
        return f"{part:.12g}"
    return f"({part.text})" if len(part.operands) == 2 else part.text
