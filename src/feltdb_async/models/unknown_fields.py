"""Finding the stored fields that a model ignores, so that an update can keep them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from feltdb_async.core.encoding.sort_keys import encode_sort_key
from feltdb_async.core.encoding.values import Value
from feltdb_async.models.fields import SchemaNode


class UnknownField(NamedTuple):
    node: SchemaNode
    """The node of the dicts `source` and `target`."""
    name: str
    source: Value
    """The dict that has the field."""
    target: Value
    """The same dict after validation, which lacks the field."""

    def restore(self) -> None:
        self.target[self.name] = self.source[self.name]


def find_unknown_fields(node: SchemaNode, source: Any, target: Any) -> Iterator[UnknownField]:
    """Yield the fields, at any depth, that the model ignored when it validated `source` to `target`."""
    if not node.has_classes:
        return
    if type(source) is dict and type(target) is dict and (children := node.select_children(target)):
        for name, item in source.items():
            field = children.get_field(name)
            if field is None:
                if name not in target and name not in children.names_by_alias:
                    yield UnknownField(node, name, source, target)
            elif name in target:
                yield from find_unknown_fields(field, item, target[name])
    elif type(source) is list and type(target) is list and (children := node.list_children):
        for source_index, target_index in _match_elements(source, target).items():
            yield from find_unknown_fields(
                children.get_member(target_index), source[source_index], target[target_index]
            )


def _match_elements(source: list[Any], target: list[Any]) -> dict[int, int]:
    """Map the indexes of `source` to those of `target`, which a validator may have sorted, filtered or modified.

    Elements are matched by equal fields, then by the field values that only one element has, and then by order.
    """
    names = {name for item in target if type(item) is dict for name in item}

    def get_field_keys(item: Any) -> frozenset[tuple[str, bytes]]:
        if type(item) is not dict:
            return frozenset([("", encode_sort_key(item))])
        return frozenset((name, encode_sort_key(field)) for name, field in item.items() if name in names)

    source_keys = dict(enumerate(map(get_field_keys, source)))
    target_keys = dict(enumerate(map(get_field_keys, target)))
    matches: dict[int, int] = {}

    def add_match(source_index: int, target_index: int) -> None:
        matches[source_index] = target_index
        del source_keys[source_index], target_keys[target_index]

    all_target_keys, equal_targets = [*target_keys.values()], _group_indexes(target_keys)
    for index, keys in list(source_keys.items()):
        if equal_targets[keys]:
            add_match(index, equal_targets[keys].popleft())

    source_by_key, target_by_key = _index_unique_keys(source_keys), _index_unique_keys(target_keys)
    shared = Counter((index, target_by_key[key]) for key, index in source_by_key.items() if key in target_by_key)
    for source_index, target_index in sorted(shared, key=lambda pair: (-shared[pair], abs(pair[0] - pair[1]), pair)):
        if source_index in source_keys and target_index in target_keys:
            add_match(source_index, target_index)

    matches |= zip(source_keys, target_keys, strict=False)
    # Elements that validation has made equal keep their order.
    equal_targets = _group_indexes(dict(enumerate(all_target_keys)))
    return {index: equal_targets[all_target_keys[matches[index]]].popleft() for index in sorted(matches)}


def _group_indexes[K](keys_by_index: dict[int, K]) -> defaultdict[K, deque[int]]:
    groups: defaultdict[K, deque[int]] = defaultdict(deque)
    for index, key in keys_by_index.items():
        groups[key].append(index)
    return groups


def _index_unique_keys[K](keys_by_index: dict[int, frozenset[K]]) -> dict[K, int]:
    counts = Counter(key for keys in keys_by_index.values() for key in keys)
    return {key: index for index, keys in keys_by_index.items() for key in keys if counts[key] == 1}
