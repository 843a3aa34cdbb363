"""Index selection. The choice depends on the shape of a query and not on its operands, so it is cached.

`core/schema/indexes.py` describes the key spaces of an index. The matches of a query can lie in several of them, so an
`IndexMatch` has a list of access paths. Invariants:

- Every match has an entry within at least one access path.
- An entry that is not truncated proves the conditions that its access path consumes. The others are `residual`.
- A record is found twice only by access paths that are both marked `may_repeat`.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Final, NamedTuple

from feltdb_async.core.encoding.field_paths import ID_PATH, Path, SortTerm
from feltdb_async.core.encoding.sort_keys import MISSING_KEY
from feltdb_async.core.query.query import Query
from feltdb_async.core.schema.catalog import Catalog, IndexDefinition
from feltdb_async.core.schema.indexes import MEMBER_SPACE, MULTIVALUED_MEMBER_SPACE, MULTIVALUED_SPACE, RECORD_SPACE
from feltdb_async.limits import MAX_IN_VALUES

# Several `in` conditions multiply. Past this many ranges, the later ones are tested on the records instead.
_MAX_RANGES: Final = MAX_IN_VALUES + 1
_MAX_CACHED_SHAPES: Final = 256


class _ConditionShape(NamedTuple):
    """A condition without its operand."""

    path: Path | None
    """None for a field that no index has."""
    operator: str
    is_range: bool
    point_count: int
    matches_missing: bool
    has_intervals: bool
    matches_substring: bool


class AccessPath(NamedTuple):
    """A way to read one space of an index. Conditions are given by their position in the query's `where`."""

    space: int
    equality_conditions: list[int]
    """For each leading field, the condition whose points it must equal."""
    bounds: list[int]
    """The conditions whose intervals limit the next field."""
    is_substring: bool
    """Whether the one bound is a `contains`, which limits the field to its `substring_interval`."""
    residual: list[int]
    order_start: int | None
    """The position of the field at which the entries follow the query's order, if they do."""
    may_repeat: bool


class IndexMatch(NamedTuple):
    """How an index serves a query. The first access path finds most matches, and the others are often empty."""

    score: tuple[int, ...]
    definition: IndexDefinition
    access_paths: list[AccessPath]


def select_index(query: Query, catalog: Catalog) -> IndexMatch | None:
    """Return the match of the best index, or None if a scan of the records is as good."""
    constraints = catalog.constraints.get(query.collection)
    if constraints is None or not constraints.indexes:
        return None
    # The cache key holds only indexed paths, so that long field names in queries cannot exhaust memory.
    indexed_paths = constraints.indexed_paths
    where = tuple(
        [
            (
                indexed_paths.get(predicate.path),
                predicate.operator,
                predicate.interval is not None,
                len(predicate.points),
                MISSING_KEY in predicate.points,
                bool(predicate.intervals),
                predicate.operator == "contains" and predicate.substring_interval is not None,
            )
            for predicate in query.where
        ]
    )
    order = tuple([(indexed_paths.get(path), descending) for path, descending in query.order])
    try:
        index_match: IndexMatch | None = constraints.index_matches[where, order]
    except KeyError:
        if len(constraints.index_matches) >= _MAX_CACHED_SHAPES:
            constraints.index_matches.clear()
        index_match = constraints.index_matches[where, order] = _choose_index(
            [_ConditionShape(*shape) for shape in where], query, catalog
        )
    return index_match


def _choose_index(where: list[_ConditionShape], query: Query, catalog: Catalog) -> IndexMatch | None:
    indexes, order = catalog.list_ready_indexes(query.collection), query.order
    id_conditions = [condition for condition in where if condition.path == ID_PATH and condition.operator != "!="]
    index_matches = [
        _IndexMatcher(where, order, index).build_match(catalog.describe(index).unique) for index in indexes
    ]
    best = max(index_matches, key=attrgetter("score"), default=None)
    if best is None or not all(condition.is_range for condition in id_conditions):
        return None
    primary = best.access_paths[0]
    is_selective = primary.equality_conditions or (primary.bounds and not (id_conditions and not order))
    return best if is_selective or (order and primary.order_start is not None) else None


class _Space(NamedTuple):
    """A key space of an index, and the fields for which its keys are complete."""

    number: int
    expanded: int | None
    """The position of the field for whose values or members a record has one entry each."""
    field_count: int
    """How many leading fields have keys that represent all of the record's values."""


class _IndexMatcher:
    """Matches the conditions and the order of a query against one index."""

    def __init__(self, where: list[_ConditionShape], order: tuple[SortTerm, ...], index: IndexDefinition) -> None:
        self._where = where
        self._order = order
        self._index = index
        self._equalities: list[int] = []
        self._member_position: int | None = None
        """The position of the field that a `contains` fixes. Only one field can be fixed that way."""
        self._choose_equalities()
        # An `in` can list both a date and a datetime within that day.
        self._has_overlapping_operands = any(
            where[position].has_intervals and where[position].point_count > 1 for position in self._equalities
        )

    def _choose_equalities(self) -> None:
        range_count = 1
        for position, (path, _) in enumerate(self._index.terms):
            options = [
                (condition.point_count, number)
                for number, condition in enumerate(self._where)
                if condition.path == path
                and not condition.is_range
                and condition.operator != "!="
                and (condition.operator != "contains" or self._member_position is None)
                and range_count * condition.point_count <= _MAX_RANGES
            ]
            if not options:
                return
            point_count, choice = min(options)
            self._equalities.append(choice)
            range_count *= point_count
            if self._where[choice].operator == "contains":
                self._member_position = position

    def build_match(self, is_unique: bool) -> IndexMatch:
        access_paths = [*self._iterate_access_paths()]
        primary, field_count = access_paths[0], len(self._index.terms)
        is_exact = primary.order_start is not None and primary.order_start + len(self._order) == field_count
        is_lookup = (
            is_unique
            and len(primary.equality_conditions) == field_count
            and self._member_position is None
            and not any(self._where[number].matches_missing for number in primary.equality_conditions)
        )
        score = (
            is_lookup,
            len(primary.equality_conditions),
            bool(primary.bounds),
            primary.order_start is not None,
            is_exact,
            -field_count,
        )
        return IndexMatch(score, self._index, access_paths)

    def _iterate_access_paths(self) -> Iterator[AccessPath]:
        member, nested, field_count = self._member_position, self._index.nested_positions, len(self._index.terms)
        value_spaces = [_Space(RECORD_SPACE, None, field_count)]
        for position in nested:
            # The nested fields before `position` have one value each, and those after it may have several.
            usable_count = next((other for other in nested if other > position), field_count)
            value_spaces.append(_Space(MULTIVALUED_SPACE + position, position, usable_count))
        if member is None:
            for space in value_spaces:
                yield from self._iterate_space_paths(space, self._equalities)
            return
        yield from self._iterate_space_paths(_Space(MEMBER_SPACE + member, member, field_count), self._equalities)
        if nested:
            usable_count = next((other for other in nested if other != member), field_count)
            yield from self._iterate_space_paths(
                _Space(MULTIVALUED_MEMBER_SPACE + member, member, usable_count), self._equalities
            )
        if self._where[self._equalities[member]].matches_substring:
            for space in value_spaces:
                yield from self._iterate_space_paths(
                    space, self._equalities[:member], substring=self._equalities[member]
                )

    def _iterate_space_paths(
        self, space: _Space, equalities: list[int], substring: int | None = None
    ) -> Iterator[AccessPath]:
        equalities = equalities[: space.field_count]
        if len(equalities) == space.field_count:
            yield self._build_access_path(space, equalities, [])
        elif substring is not None:
            yield self._build_access_path(space, equalities, [substring], is_substring=True)
        else:
            path, _ = self._index.terms[len(equalities)]
            bounds = [
                number for number, condition in enumerate(self._where) if condition.is_range and condition.path == path
            ]
            # Different values of one record may satisfy two bounds, so their intervals must not be intersected.
            yield self._build_access_path(
                space, equalities, bounds[:1] if len(equalities) == space.expanded else bounds
            )
        for position, number in enumerate(equalities):
            if self._where[number].has_intervals:
                yield self._build_access_path(space, equalities[:position], [number])

    def _build_access_path(
        self, space: _Space, equalities: list[int], bounds: list[int], is_substring: bool = False
    ) -> AccessPath:
        terms, order, expanded = self._index.terms, self._order, space.expanded
        consumed = equalities if is_substring else equalities + bounds
        residual = [number for number in range(len(self._where)) if number not in consumed]
        # The key of the expanded field is one value or member, which is not what the record sorts by.
        order_starts = [
            start
            for start in range(len(equalities) + 1)
            if terms[start : start + len(order)] == order
            and start + len(order) <= space.field_count
            and expanded not in range(start, start + len(order))
        ]
        order_start = order_starts[-1] if order_starts and (order or len(equalities) == len(terms)) else None
        return AccessPath(
            space.number,
            equalities,
            bounds,
            is_substring,
            residual,
            order_start,
            self._has_overlapping_operands or self._may_repeat(space, equalities),
        )

    def _may_repeat(self, space: _Space, equalities: list[int]) -> bool:
        if space.expanded is None:
            return False
        # A multivalued record can satisfy one `contains` both by a member and by a substring.
        if space.expanded >= len(equalities) or (
            self._member_position is not None and space.number >= MULTIVALUED_SPACE
        ):
            return True
        condition = self._where[equalities[space.expanded]]
        return condition.point_count > 1 or condition.has_intervals
