"""Resolving a query's names and key paths against a database, and checking that it is valid."""

import re
from dataclasses import dataclass, replace

from khop.data.rows.query.parser import parse_query
from khop.data.rows.query.syntax import (
    ColumnReference,
    JoinStep,
    PredictiveQuery,
    QueryCondition,
    QueryExpression,
    QueryLiteral,
    WindowAggregate,
    list_aggregates,
    list_columns,
)
from khop.errors import KhopError
from khop.tables.database.linking import LinkedDatabase

KeyPath = tuple[JoinStep, ...]
MAX_PATH_LENGTH = 3
LOGICAL_OPERATORS = "AND", "OR", "NOT"
COUNT_PREFIXES: dict[tuple[str, object], str] = {("=", 0): "no", (">", 0): "has", (">=", 1): "has"}
OPERATOR_NAMES = {"=": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def resolve_query(text: str, database: LinkedDatabase) -> PredictiveQuery:
    """Parse `text`, and return it with exact names, key paths and a name for its label."""
    query = parse_query(text)
    resolver = _QueryResolver(query, database)
    entity = resolver.resolve_entity()
    target = resolver.resolve(query.target, entity.table)
    entity_filter = resolver.resolve_condition(query.entity_filter, entity.table)
    assumption = resolver.resolve_condition(query.assumption, entity.table)
    name = query.name or name_expression(target)
    query = PredictiveQuery(text, target, name, query.top, entity, entity_filter, assumption)
    _check_windows(query)
    _check_target(query)
    return query


def name_expression(node: QueryExpression) -> str:
    """Return a short name for the values of `node`, such as `sum_amount` or `no_orders`."""
    match node:
        case ColumnReference():
            return node.column or node.table
        case WindowAggregate(function="LIST_DISTINCT"):
            return name_expression(node.column)
        case WindowAggregate():
            return f"{node.function.lower()}_{name_expression(node.column)}"
        case QueryCondition(operator, (left, QueryLiteral(value))) if operator in OPERATOR_NAMES:
            is_count = isinstance(left, WindowAggregate) and left.function == "COUNT"
            prefix = COUNT_PREFIXES.get((operator, value))
            if is_count and prefix:
                return name_expression(left).replace("count", prefix, 1)
            suffix = f"{value:g}" if isinstance(value, float) else re.sub(r"\W+", "_", str(value))
            return f"{name_expression(left)}_{OPERATOR_NAMES[operator]}_{suffix[:20]}"
    return "label"


@dataclass(frozen=True)
class _QueryResolver:
    query: PredictiveQuery
    database: LinkedDatabase

    def resolve_entity(self) -> ColumnReference:
        entity = self._resolve_names(self.query.entity)
        schema = self.database.tables[entity.table].schema
        if entity.column is None or entity.column in schema.primary_key:
            return entity
        keys = [key for key in schema.foreign_keys if key.columns == [entity.column]]
        choices = [f"{key.table}.{key.referenced_columns[0]}" for key in keys]
        choices.append(f"{entity.table}.{next(iter(schema.primary_key), '*')}")
        message = f"{entity} is not a primary key. Did you mean {' or '.join(choices)}?"
        if not keys:
            message += " To predict for each of its values, add a table that lists them."
        raise self.query.make_error(message, entity.column_position)

    def resolve_condition(
        self, node: QueryExpression | None, table: str, event_path: KeyPath | None = None
    ) -> QueryExpression | None:
        return None if node is None else self.resolve(self._to_condition(node), table, event_path)

    def resolve(
        self, node: QueryExpression, table: str, event_path: KeyPath | None = None
    ) -> QueryExpression:
        """Resolve `node` for the rows of `table`. `event_path` is set inside an aggregate."""
        match node:
            case ColumnReference():
                return self._resolve_column(node, table, event_path or ())
            case WindowAggregate() if event_path is not None:
                raise self.query.make_error("an aggregate cannot contain another.", node.position)
            case WindowAggregate():
                return self._resolve_aggregate(node, table)
            case QueryCondition(operator, operands):
                if operator in LOGICAL_OPERATORS:
                    operands = tuple(map(self._to_condition, operands))
                elif all(isinstance(operand, QueryLiteral) for operand in operands):
                    message = "this compares only constants. Write a column as TABLE.COLUMN."
                    raise self.query.make_error(message, node.position)
                operands = tuple(self.resolve(item, table, event_path) for item in operands)
                return replace(node, operands=operands)
        return node

    def _to_condition(self, node: QueryExpression) -> QueryCondition:
        if isinstance(node, ColumnReference):  # A boolean column.
            return QueryCondition("=", (node, QueryLiteral(True, node.position)), node.position)
        if not isinstance(node, QueryCondition):
            message = "this is a value, and a condition is needed. Compare it, as in `> 0`."
            raise self.query.make_error(message, node.position)
        return node

    def _resolve_names(self, node: ColumnReference) -> ColumnReference:
        position = node.position
        try:
            table = self.database.resolve_table(node.table)
            position = node.column_position
            column = node.column and self.database.resolve_column(table, node.column)
        except KhopError as error:
            raise self.query.make_error(str(error), position) from None
        return replace(node, table=table, column=column)

    def _resolve_column(
        self, node: ColumnReference, table: str, event_path: KeyPath
    ) -> ColumnReference:
        node = self._resolve_names(node)
        if node.column is None:
            raise self.query.make_error(
                "only COUNT takes `*`. Name a column.", node.column_position
            )
        tables = [table, *(step.parent for step in event_path)]
        if node.table in tables:
            return replace(node, path=event_path[: tables.index(node.table)])
        paths = _keep_shortest(self._list_paths(table, node.table))
        if len(paths) != 1:
            cause = f"refers to {node.table} by several keys" if paths else "has no such parent row"
            advice = "" if paths else " For child rows, use an aggregate with a window."
            message = f"{node} has no single value for a row of {table}, which {cause}.{advice}"
            raise self.query.make_error(message, node.position)
        return replace(node, path=paths[0])

    def _resolve_aggregate(self, node: WindowAggregate, entity: str) -> WindowAggregate:
        column, make_error = self._resolve_names(node.column), self.query.make_error
        if column.column is None and node.function != "COUNT":
            raise make_error("only COUNT takes `*`. Name a column.", column.column_position)
        if not (paths := self._list_paths(column.table, entity)):
            message = f"no foreign keys lead from {column.table} to {entity}. `khop inspect "
            raise make_error(f"{message}--database` lists the keys.", column.position)
        if self.database.tables[column.table].time is None:
            message = f"table {column.table!r} has no time column. Name one with --schema."
            raise make_error(message, column.position)
        for key in map(self._resolve_names, node.via):
            matching = [path for path in paths if any(_uses_key(step, key) for step in path)]
            if not matching:
                message = f"{key} does not lead to {entity}. Write {_format_paths(paths)}."
                raise make_error(message, key.position)
            paths = matching
        if len(paths := _keep_shortest(paths)) > 1:
            cause = f"several keys lead from {column.table} to {entity}"
            message = f"{cause}. After {column}, write {_format_paths(paths)}."
            raise make_error(message, column.position)
        condition = self.resolve_condition(node.condition, column.table, paths[0])
        return replace(node, column=column, via=(), condition=condition, path=paths[0])

    def _list_paths(self, source: str, target: str, length: int = MAX_PATH_LENGTH) -> list[KeyPath]:
        """Return the chains of at most `length` foreign keys from `source` to `target`."""
        paths: list[KeyPath] = []
        for key in self.database.tables[source].schema.foreign_keys if length else []:
            step = JoinStep(source, key.name, key.table)
            paths += [(step,)] * (key.table == target)
            paths += [(step, *rest) for rest in self._list_paths(key.table, target, length - 1)]
        return paths


def _uses_key(step: JoinStep, key: ColumnReference) -> bool:
    return step.child == key.table and key.column in [step.name, *step.name.split("+")]


def _keep_shortest(paths: list[KeyPath]) -> list[KeyPath]:
    return [path for path in paths if len(path) == min(map(len, paths))]


def _format_paths(paths: list[KeyPath]) -> str:
    paths = _keep_shortest(paths)
    common = set.intersection(*map(set, paths)) if len(paths) > 1 else set()
    return " or ".join(
        " ".join(f"VIA {s.child}.{s.name.split('+')[0]}" for s in path if s not in common)
        for path in paths
    )


def _check_windows(query: PredictiveQuery) -> None:
    for aggregate in list_aggregates(query.entity_filter):
        if aggregate.end.amount > 0:
            raise query.make_error(
                "the entities cannot be selected by their future, which is unknown at prediction. "
                "Use a past window such as (-90, 0), or write ASSUMING to select training rows.",
                aggregate.position,
            )
    for aggregate in query.future_aggregates:
        if aggregate.end.is_months != query.future_aggregates[0].end.is_months:
            message = "future windows cannot mix months with other units."
            raise query.make_error(message, aggregate.position)
    aggregates = list_aggregates(query.target)
    if aggregates and all(aggregate.end.amount <= 0 for aggregate in aggregates):
        message = "this window is in the past, so its value is known. Use one such as (0, 30)."
        raise query.make_error(message, aggregates[0].position)
    if query.assumption and not aggregates:
        message = "ASSUMING needs a target with a window. Use WHERE."
        raise query.make_error(message, query.assumption.position)


def _check_target(query: PredictiveQuery) -> None:
    target, aggregates = query.target, list_aggregates(query.target)
    if isinstance(target, QueryLiteral):
        message = "the target is a constant. Write a column as TABLE.COLUMN."
        raise query.make_error(message, target.position)
    for column in list_columns(target) if not aggregates else []:
        if column.path:
            message = f"the target must be a column of {query.entity.table}, or an aggregate."
            raise query.make_error(message, column.position)
    for clause in target, query.entity_filter, query.assumption:
        for aggregate in list_aggregates(clause):
            if aggregate.function == "LIST_DISTINCT" and aggregate is not target:
                message = "LIST_DISTINCT can only be the whole target. Use COUNT with WHERE."
                raise query.make_error(message, aggregate.position)
    if query.top and getattr(target, "function", None) != "LIST_DISTINCT":
        raise query.make_error("RANK TOP needs a LIST_DISTINCT target.", target.position)
