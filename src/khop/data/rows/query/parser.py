"""The grammar of predictive queries."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer_NonRecursive, UnexpectedInput, v_args
from lark.exceptions import VisitError

from khop.data.rows.query.syntax import (
    ColumnReference,
    PredictiveQuery,
    QueryCondition,
    QueryError,
    QueryLiteral,
    TimeOffset,
    WindowAggregate,
)
from khop.preprocessing.dates import UNIT_SECONDS, YEAR

FUNCTIONS = "COUNT COUNT_DISTINCT SUM AVG MIN MAX FIRST LAST LIST_DISTINCT".split()  # noqa: SIM905
KEYWORDS = """PREDICT AS RANK TOP CLASSIFY FOR EACH WHERE ASSUMING VIA AND OR NOT IN IS NULL LIKE
    CONTAINS STARTS ENDS WITH""".split()  # noqa: SIM905
UNITS = {unit: TimeOffset(UNIT_SECONDS[unit]) for unit in list(UNIT_SECONDS)[:5]}
UNITS |= {"months": TimeOffset(1, is_months=True), "years": TimeOffset(12, is_months=True)}
MAX_WINDOW_YEARS, MAX_TOP, MAX_NESTING = 1000, 1000, 50
IDENTIFIER = r'(?:\w+|"(?:[^"]|"")+"|`(?:[^`]|``)+`)'

# A column is one token, so a table or a column may be named like a keyword.
GRAMMAR = rf"""
start: _PREDICT disjunction [alias] [ranking] _FOR _EACH column [entity_filter] [assumption] ";"?
alias: _AS (WORD | STRING)
ranking: _RANK _TOP NUMBER | _CLASSIFY
entity_filter: _WHERE disjunction
assumption: _ASSUMING disjunction

?disjunction: conjunction (_OR conjunction)*
?conjunction: negation (_AND negation)*
?negation: _NOT negation -> negate
    | "(" disjunction ")"
    | operand
    | operand COMPARATOR operand -> compare
    | operand test -> apply_test
    | operand _NOT test -> apply_negated_test
    | operand _IS _NULL -> is_null
    | operand _IS _NOT _NULL -> is_not_null
test: _IS? _IN "(" literal ("," literal)* ")" -> in_list
    | _LIKE text -> like
    | _CONTAINS text -> contains
    | _STARTS _WITH text -> starts_with
    | _ENDS _WITH text -> ends_with

?operand: column | literal | aggregate
aggregate: FUNCTION "(" column via [_WHERE disjunction] "," bound "," bound ["," WORD] ")"
via: (_VIA column)*
?bound: NUMBER | INFINITY
column: COLUMN
?literal: text | NUMBER -> number | BOOLEAN -> boolean
text: STRING

COLUMN.3: /(?!\d+\.\d){IDENTIFIER}\.(?:{IDENTIFIER}|\*)/
FUNCTION.2: /(?:{"|".join(FUNCTIONS)})\b/i
BOOLEAN.2: /(?:TRUE|FALSE)\b/i
INFINITY.2: /[-+]?INF\b/i
NUMBER: /[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?/i
STRING: /'(?:[^']|'')*'|"(?:[^"]|"")*"/
WORD: /[^\W\d]\w*/
COMPARATOR: /<=|>=|!=|<>|==|[=<>]/
%ignore /\s+|--[^\n]*/
""" + "".join(f"_{word}.2: /{word}\\b/i\n" for word in KEYWORDS)

TOKEN_DESCRIPTIONS = {
    "COLUMN": "TABLE.COLUMN",
    "FUNCTION": "an aggregate such as COUNT(orders.*, 0, 30, days)",
    "NUMBER": "a number",
    "STRING": "'text'",
    "WORD": "a name",
    "COMPARATOR": "a comparison such as =",
    "LPAR": "'('",
    "RPAR": "')'",
    "COMMA": "','",
    "$END": "the end of the query",
    "_FOR": "FOR EACH",
    "_RANK": "RANK TOP",
    "_IS": "IS NULL",
}
# The tokens that would lengthen the list of expected ones, and rarely help.
UNLISTED_TOKENS = {"BOOLEAN", "INFINITY", "SEMICOLON", "_CLASSIFY", "_AS", "_ASSUMING"}
UNLISTED_TOKENS |= {"_LIKE", "_CONTAINS", "_STARTS", "_ENDS", "_NOT"}


def parse_query(text: str) -> PredictiveQuery:
    """Return the syntax tree of `text`, whose names are not yet resolved."""
    try:
        return _TreeBuilder(text).transform(_create_parser().parse(text))
    except UnexpectedInput as error:
        raise _describe_syntax_error(text, error) from None
    except VisitError as error:
        raise error.orig_exc from None


@cache
def _create_parser() -> Lark:
    return Lark(GRAMMAR, parser="lalr")


def _describe_syntax_error(text: str, error: Any) -> QueryError:
    is_end = getattr(getattr(error, "token", None), "type", "") == "$END"
    position = len(text.rstrip()) if is_end else error.pos_in_stream
    expected: Collection[str] = error.interactive_parser.accepts()
    names = [TOKEN_DESCRIPTIONS.get(n, n.strip("_")) for n in set(expected) - UNLISTED_TOKENS]
    found = next(iter(re.findall(r"\w+|\S", text[position:])), "")
    cause = f"unexpected {found!r}" if found else "the query ends early"
    if found in ("'", '"', "`") and found not in text[position + 1 :]:
        return QueryError("this quote is never closed.", text, position)
    words = [name.strip("_") for name in expected if name.startswith("_")]
    words += FUNCTIONS if "FUNCTION" in expected else []
    matches = get_close_matches(found.upper(), words, n=1)
    hint = f" Did you mean {matches[0]}?" if matches else ""
    if found == ")" and "COMMA" in expected:
        hint = " An aggregate needs a window, as in COUNT(orders.*, 0, 30, days)."
    return QueryError(f"{cause}.{hint} Expected {', or '.join(sorted(names))}.", text, position)


def _unquote(name: str) -> str:
    return name[1:-1].replace(name[0] * 2, name[0]) if name[0] in "'\"`" else str(name)


def _measure_depth(node: Any) -> int:
    return 1 + max(map(_measure_depth, node.operands)) if isinstance(node, QueryCondition) else 0


@v_args(inline=True)
class _TreeBuilder(Transformer_NonRecursive):
    """Each public method converts the grammar rule of its name."""

    def __init__(self, query: str) -> None:
        super().__init__()
        self._query = query

    def _make_error(self, message: str, token: Token) -> QueryError:
        return QueryError(message, self._query, token.start_pos or 0)

    def _create_condition(self, operator: str, *operands: Any) -> QueryCondition:
        condition = QueryCondition(operator, operands, operands[0].position)
        if _measure_depth(condition) > MAX_NESTING:
            message = f"conditions are nested more than {MAX_NESTING} deep."
            raise QueryError(message, self._query, condition.position)
        return condition

    def start(self, *clauses: Any) -> PredictiveQuery:
        return PredictiveQuery(self._query, *clauses)

    def alias(self, token: Token) -> str:
        return _unquote(token).strip()

    def ranking(self, top: Token | None = None) -> int | None:
        if top is not None and not (top.isdigit() and 1 <= float(top) <= MAX_TOP):
            raise self._make_error(f"RANK TOP takes an integer from 1 to {MAX_TOP:,}.", top)
        return None if top is None else int(top)

    def entity_filter(self, condition: Any) -> Any:
        return condition

    assumption = entity_filter

    def disjunction(self, *operands: Any) -> QueryCondition:
        return self._create_condition("OR", *operands)

    def conjunction(self, *operands: Any) -> QueryCondition:
        return self._create_condition("AND", *operands)

    def negate(self, operand: Any) -> QueryCondition:
        return self._create_condition("NOT", operand)

    def compare(self, left: Any, comparator: Token, right: Any) -> QueryCondition:
        operator = {"==": "=", "<>": "!="}.get(comparator, str(comparator))
        return self._create_condition(operator, left, right)

    def is_null(self, operand: Any) -> QueryCondition:
        return self._create_condition("IS NULL", operand)

    def is_not_null(self, operand: Any) -> QueryCondition:
        return self.negate(self.is_null(operand))

    def apply_test(self, operand: Any, test: tuple[Any, ...]) -> QueryCondition:
        return self._create_condition(test[0], operand, *test[1:])

    def apply_negated_test(self, operand: Any, test: tuple[Any, ...]) -> QueryCondition:
        return self.negate(self.apply_test(operand, test))

    def in_list(self, *values: QueryLiteral) -> tuple[Any, ...]:
        return "IN", *values

    def like(self, pattern: QueryLiteral) -> tuple[Any, ...]:
        return "LIKE", pattern

    def contains(self, text: QueryLiteral) -> tuple[Any, ...]:
        return "CONTAINS", text

    def starts_with(self, text: QueryLiteral) -> tuple[Any, ...]:
        return "STARTS WITH", text

    def ends_with(self, text: QueryLiteral) -> tuple[Any, ...]:
        return "ENDS WITH", text

    def via(self, *columns: ColumnReference) -> tuple[ColumnReference, ...]:
        return columns

    def aggregate(self, function: Token, *arguments: Any) -> WindowAggregate:
        column, via, condition, first, last, unit_name = arguments
        name = (unit_name or "days").lower().removesuffix("s") + "s"
        if name not in UNITS:
            hint = "".join(f" Did you mean {m}?" for m in get_close_matches(name, UNITS, n=1))
            raise self._make_error(f"the units are {', '.join(UNITS)}.{hint}", unit_name)
        unit = UNITS[name]
        amounts = (round(float(token) * unit.amount, 6) for token in (first, last))
        start, end = (TimeOffset(amount, unit.is_months) for amount in amounts)
        for token, offset in (first, start), (last, end):
            if token is first and token.upper() == "-INF":
                continue
            if abs(offset.seconds) > MAX_WINDOW_YEARS * YEAR:
                message = f"only a start of -INF may be beyond {MAX_WINDOW_YEARS:,} years."
                raise self._make_error(message, token)
            if offset.amount % 1:
                smallest = "months" if unit.is_months else "seconds"
                raise self._make_error(f"this is not a whole number of {smallest}.", token)
        if start.amount >= end.amount:
            raise self._make_error("a window's end must be later than its start.", last)
        position = function.start_pos or 0
        return WindowAggregate(function.upper(), column, via, condition, start, end, position)

    def column(self, token: Token) -> ColumnReference:
        table, position = re.findall(IDENTIFIER, token)[0], token.start_pos or 0
        name = token[len(table) + 1 :]
        column = None if name == "*" else _unquote(name)
        return ColumnReference(_unquote(table), column, position, position + len(table) + 1)

    def number(self, token: Token) -> QueryLiteral:
        return QueryLiteral(float(token), token.start_pos or 0)

    def boolean(self, token: Token) -> QueryLiteral:
        return QueryLiteral(token.upper() == "TRUE", token.start_pos or 0)

    def text(self, token: Token) -> QueryLiteral:
        return QueryLiteral(_unquote(token), token.start_pos or 0)
