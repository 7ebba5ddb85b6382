"""Formulas in lme4's notation. The text is parsed, and never runs as Python."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_TOKEN = re.compile(r"\s*(`[^`]+`|\d+(?:\.\d+)?(?![\w.])|[\w.]+|\|\||\S)")
_FUNCTIONS = ("log", "sqrt", "factor", "offset", "I")
_MOST_TERMS, _LONGEST = 500, 5000


class Variable(NamedTuple):
    """A column, perhaps as a factor or transformed."""

    column: str
    function: str = ""
    power: float = 1.0

    def __str__(self) -> str:
        name = self.column if re.fullmatch(r"[^\W\d][\w.]*", self.column) else f"`{self.column}`"
        power = f"^{self.power:g}" if self.power != 1 else ""
        return f"{self.function}({name}{power})" if self.function else name


type Term = tuple[Variable, ...]
"""A product of variables. The intercept has none."""


class Block(NamedTuple):
    """Terms whose effects vary together between the levels of a factor."""

    terms: tuple[Term, ...]
    factor: tuple[str, ...]
    """The columns whose combinations are its levels."""
    name: str


class Drift(NamedTuple):
    """The term ar1(period | group)."""

    period: Variable
    block: Block


class Formula(NamedTuple):
    """A parsed formula. Terms are in R's order: by degree, and then as written."""

    text: str
    response: Variable | None
    fixed: tuple[Term, ...]
    offsets: tuple[Variable, ...]
    blocks: tuple[Block, ...]
    drift: Drift | None
    divisor: str | None
    """The column of weights in `total / weight ~`."""

    @property
    def variables(self) -> list[Variable]:
        """The variables of the fixed terms, the slopes and the offsets, and the drift's period."""
        terms = (*self.fixed, *(term for block in self.blocks for term in block.terms), self.offsets)
        periods = [self.drift.period] if self.drift else []
        return list(dict.fromkeys([*(variable for term in terms for variable in term), *periods]))

    @property
    def value_columns(self) -> list[str]:
        """The columns that are taken as they come: as numbers, or else as labels."""
        return list(dict.fromkeys(x.column for x in self.variables if x.function != "factor"))

    @property
    def label_columns(self) -> list[str]:
        """The columns that are labels, whatever they hold."""
        declared = [x.column for x in self.variables if x.function == "factor"]
        blocks = [*self.blocks, *([self.drift.block] if self.drift else [])]
        return list(dict.fromkeys([*(x for block in blocks for x in block.factor), *declared]))


def parse(text: str) -> Formula:
    """Parse a formula. Raises for a syntax error, or if it has no random effect."""
    if not isinstance(text, str) or len(text) > _LONGEST or text.count("(") > 100:
        raise ValueError(f"a formula is text of up to {_LONGEST:,} characters and 100 brackets")
    parser = _Parser(text)
    response = parser.variable() if "~" in parser.tokens[1:] else None
    divisor = parser.name() if response and not response.function and parser.takes("/") else None
    parser.takes("~")
    fixed = parser.with_intercept()
    parser.expect("")
    if not parser.blocks and not parser.drifts:
        raise ValueError(f"the formula {text!r} has no random effect; add one, such as (1 | group)")
    if response is not None and response.function == "factor":
        raise ValueError("the response of a formula must be a number")
    if len(parser.drifts) > 1:
        raise ValueError("a formula may have one ar1() term, of one grouping such as a or a:b")
    offsets, drift = tuple(dict.fromkeys(parser.offsets)), next(iter(parser.drifts), None)
    return Formula(text, response, fixed, offsets, tuple(parser.blocks), drift, divisor)


def unitless(column: str) -> str:
    """The error message for a covariate that holds dates or durations."""
    return (
        f"column {column!r} holds dates or times, which have no unit as a covariate; "
        f"convert it to a number, such as days since a start, or write {Variable(column, 'factor')}"
    )


type _Terms = list[frozenset[Variable]]


class _Parser:
    """A recursive-descent parser. + and - bind least, then * and /, then :."""

    def __init__(self, text: str) -> None:
        self.text, self.tokens = text, [*_TOKEN.findall(text), ""]
        self.blocks: list[Block] = []
        self.offsets: list[Variable] = []
        self.drifts: list[Drift] = []
        self.seen: dict[Variable, None] = {}

    def takes(self, *tokens: str) -> str | None:
        return self.tokens.pop(0) if self.tokens[0] in tokens else None

    def expect(self, token: str) -> None:
        if self.takes(token) is None:
            raise self.mistake(f"expected {token or '+ or the end'}")

    def mistake(self, problem: str) -> ValueError:
        place = repr(self.tokens[0]) if self.tokens[0] else "its end"
        return ValueError(f"cannot read the formula {self.text!r} at {place}: {problem}")

    def with_intercept(self) -> tuple[Term, ...]:
        terms = self.sum([frozenset()])
        return tuple(tuple(x for x in self.seen if x in term) for term in sorted(terms, key=len))

    def sum(self, terms: _Terms) -> _Terms:
        is_bracketed = not terms
        sign: str | None = self.takes("-") or "+"
        while sign:
            if self.takes("0"):
                sign, found = "-" if sign == "+" else "+", [frozenset[Variable]()]
            elif not (found := self.product()) and sign == "-":
                raise self.mistake("a random effect or an offset can only be added")
            if sign == "-" and frozenset() in found and is_bracketed:
                raise self.mistake("drop the intercept outside the brackets")
            terms = [*dict.fromkeys(terms + found)] if sign == "+" else [x for x in terms if x not in found]
            sign = self.takes("+", "-")
        return terms

    def product(self) -> _Terms:
        terms = self.interaction()
        while operator := self.takes("*", "/"):
            right = self.interaction()
            if operator == "*":
                terms = terms + right + self.crossed(terms, right)
            else:
                terms = terms + self.crossed([frozenset().union(*terms)], right)
        return terms

    def interaction(self) -> _Terms:
        terms = self.atom()
        while self.takes(":"):
            terms = self.crossed(terms, self.atom())
        return terms

    def crossed(self, left: _Terms, right: _Terms) -> _Terms:
        if not (left and right):
            raise self.mistake("a random effect or an offset can only be added")
        if len(left) * len(right) > _MOST_TERMS:
            raise self.mistake(f"there are over {_MOST_TERMS} terms")
        return [a | b for a in left for b in right]

    def atom(self) -> _Terms:
        if self.takes("1"):
            return [frozenset()]
        if self.tokens[:2] == ["offset", "("]:
            del self.tokens[:2]
            self.offsets.append(self.variable())
            self.expect(")")
            return []
        if self.tokens[:2] == ["ar1", "("]:
            del self.tokens[:2]
            self.drift()
            return []
        if not self.takes("("):
            self.seen[variable := self.variable()] = None
            return [frozenset([variable])]
        if self.has_bar():
            self.random_effect()
            return []
        terms = self.sum([])
        self.expect(")")
        return terms

    def random_effect(self) -> None:
        before, slopes = self.additions, self.with_intercept()
        if not slopes or self.additions > before:
            raise self.mistake("a random effect needs plain terms before its bar")
        parts = [(term,) for term in slopes] if self.takes("|", "||") == "||" else [slopes]
        self.blocks += [Block(part, *factor) for factor in self.factors() for part in parts]
        self.expect(")")

    @property
    def additions(self) -> int:
        return len(self.blocks) + len(self.offsets) + len(self.drifts)

    def drift(self) -> None:
        """glmmTMB's `factor(period) + 0` means the same as `period`."""
        if self.takes("0"):
            self.expect("+")
        if (period := self.variable()).function == "factor":
            period = Variable(period.column)
        if sign := self.takes("+", "-"):
            self.expect("0" if sign == "+" else "1")
        self.expect("|")
        for columns, name in self.factors():
            self.drifts.append(Drift(period, Block(((),), columns, f"ar1({period} | {name})")))
        self.expect(")")

    def has_bar(self) -> bool:
        """Whether the bracket that has just opened holds a bar, and so is a random effect."""
        depth = 0
        for token in self.tokens:
            depth += (token == "(") - (token == ")")
            if depth < 0 or (depth == 0 and token in ("|", "||")):
                return depth == 0
        return False

    def factors(self) -> Iterator[tuple[tuple[str, ...], str]]:
        """`a/b` is a and b:a, as lme4 names them."""
        columns: tuple[str, ...] = ()
        name = ""
        while not columns or self.takes("/"):
            own = [self.grouping()]
            while self.takes(":"):
                own.append(self.grouping())
            outer = f"({name})" if len(columns) > 1 else name
            columns, name = (*own, *columns), ":".join([*own, outer] if columns else own)
            yield columns, name

    def grouping(self) -> str:
        if (variable := self.variable()).function not in ("", "factor"):
            raise self.mistake("only columns can follow a bar")
        return variable.column

    def variable(self) -> Variable:
        name = self.name()
        if not self.takes("("):
            return Variable(name)
        if (name := name.removeprefix("as.")) not in _FUNCTIONS or name == "offset":
            advice = "write successes / trials ~" if name == "cbind" else "compute it as a column"
            raise self.mistake(f"{name}() is not among {', '.join(_FUNCTIONS)}; {advice}")
        column, power = self.name(), 1.0
        if name == "I" and self.takes("^"):
            if not re.fullmatch(r"\d+(\.\d+)?", self.tokens[0]):
                raise self.mistake("expected a number")
            power = float(self.tokens.pop(0))
        self.expect(")")
        return Variable(column, name, power)

    def name(self) -> str:
        if not re.fullmatch(r"`[^`]+`|(?!\d+(\.\d+)?$)[\w.]+", self.tokens[0]):
            raise self.mistake("expected a column's name; put one that has spaces or signs in `back quotes`")
        return self.tokens.pop(0).strip("`")
