"""Implement `--envlint-order`: run the tests in one process, in the requested order."""

import copy
import json
import random
from collections.abc import Callable, Generator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from envlint._base.printable import escape_unprintable

type OrderFunction = Callable[[list[pytest.Item]], list[pytest.Item]]
_ORDER_CHOICES = "usual, collected, reverse, twice, shuffle:SEED, list:JSON or file:PATH"
# Option values that disable xdist, pytest-randomly, pytest-random-order and pytest-reverse.
_REORDERING_OPTION_OVERRIDES = {
    "numprocesses": 0,
    "randomly_reorganize": False,
    "random_order_enabled": False,
    "random_order_bucket": "none",
    "reverse": False,
}
_ORDERING_MARKS = frozenset(["order", "run", "dependency"])
"""The marks of pytest-order, pytest-ordering and pytest-dependency."""


class OrderPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._order: str = config.option.envlint_order
        self._excluded_nodeid: str | None = config.option.envlint_exclude
        self._reorder = _parse_order(self._order, config.invocation_params.dir)
        self._collection_indexes: dict[int, int] = {}
        for name, value in _REORDERING_OPTION_OVERRIDES.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)

    def pytest_report_header(self) -> str:
        return escape_unprintable(f"envlint: order {self._order}")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collection_indexes.setdefault(id(item), len(self._collection_indexes))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        """Reorder `session.items` here, after every plugin's `pytest_collection_modifyitems`."""
        items = [item for item in session.items if item.nodeid != self._excluded_nodeid]
        seen_ids: set[int] = set()
        ordered_items = []
        for item in self._apply_order(items):
            ordered_items.append(_clone_item(item) if id(item) in seen_ids else item)
            seen_ids.add(id(item))
        session.items[:] = ordered_items
        return (yield)

    def _apply_order(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Return `items` in the requested order.

        A test with an ordering mark declares its dependence on other tests. So the generated orders
        leave it in place, run it once, and move no test past it.
        """
        if self._order == "collected":
            return sorted(items, key=self._get_collection_index)
        if self._order.startswith(("list:", "file:")):
            return self._reorder(items)
        ordered_items: list[pytest.Item] = []
        for is_pinned, group in groupby(items, _has_ordering_mark):
            segment = list(group)
            if not is_pinned and self._order.startswith("shuffle:"):
                segment.sort(key=self._get_collection_index)
            ordered_items += segment if is_pinned else self._reorder(segment)
        return ordered_items

    def _get_collection_index(self, item: pytest.Item) -> int:
        return self._collection_indexes.get(id(item), len(self._collection_indexes))


def _has_ordering_mark(item: pytest.Item) -> bool:
    return any(mark.name in _ORDERING_MARKS for mark in item.iter_markers())


def _parse_order(order: str, directory: Path) -> OrderFunction:
    """Return the function that reorders items as the `--envlint-order` value `order` specifies.

    The path in `file:PATH` is relative to `directory`.
    """
    name, _, argument = order.partition(":")
    if order in ("usual", "collected"):
        return list
    if order == "reverse":
        return lambda items: items[::-1]
    if order == "twice":
        return lambda items: [item for item in items for _ in range(2)]
    if name == "shuffle" and argument:
        return lambda items: _shuffle_items(items, argument)
    if name in ("list", "file") and argument:
        nodeids = _load_nodeids(directory / argument if name == "file" else argument)
        return lambda items: _select_items(items, nodeids)
    raise pytest.UsageError(f"--envlint-order: expected {_ORDER_CHOICES}, not {order!r}")


def _load_nodeids(source: Path | str) -> list[str]:
    """Parse a JSON list of node IDs from `source`, which is a file path or the JSON text itself."""
    try:
        nodeids = json.loads(source.read_bytes() if isinstance(source, Path) else source)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(f"--envlint-order: cannot read {source}: {error}") from None
    if not isinstance(nodeids, list) or not all(isinstance(nodeid, str) for nodeid in nodeids):
        raise pytest.UsageError(f"--envlint-order: {source} must hold a JSON list of node ids")
    return nodeids


def _select_items(items: list[pytest.Item], nodeids: Sequence[str]) -> list[pytest.Item]:
    items_by_nodeid = {item.nodeid: item for item in items}
    return [items_by_nodeid[nodeid] for nodeid in nodeids if nodeid in items_by_nodeid]


def _shuffle_items(items: list[pytest.Item], seed: str) -> list[pytest.Item]:
    """Shuffle each level of the collection tree, keeping packages, modules and classes contiguous.

    A node's sort key depends only on `seed` and its node ID, so a subset of the suite keeps its
    relative order under the same seed.
    """
    sort_keys: dict[object, tuple[float, int]] = {}

    def get_sort_key(node: Any) -> tuple[float, int]:
        if node not in sort_keys:
            node_seed = f"{seed} {node.nodeid}".encode(errors="backslashreplace")
            sort_keys[node] = random.Random(node_seed).random(), len(sort_keys)
        return sort_keys[node]

    return sorted(items, key=lambda item: [get_sort_key(node) for node in item.listchain()])


def _clone_item(item: pytest.Item) -> pytest.Item:
    """Return a copy of `item` with its own fixture request, instance and doctest namespace.

    pytest keeps per-run state on an item, so one object cannot safely run twice.
    """
    clone: Any = copy.copy(item)
    attributes = vars(clone)
    for name in ("_report_sections", "user_properties", "own_markers"):
        attributes[name] = attributes[name][:]
    clone.stash = clone._store = pytest.Stash()
    clone.stash._storage.update(item.stash._storage)
    if getattr(item, "cls", None) is not None:
        attributes.pop("_instance", None)
        clone._obj = None
        if hasattr(getattr(item, "obj", None), "hypothesis"):
            # Hypothesis fails a method that runs on a second instance, unless it is parametrized.
            clone.own_markers.append(pytest.mark.parametrize((), [()]).mark)
    if "dtest" in attributes:
        clone.dtest = copy.copy(clone.dtest)
        clone.dtest.globs = dict(clone.dtest.globs)
    if hasattr(clone, "_initrequest"):
        clone._initrequest()
    assert isinstance(clone, pytest.Item)
    return clone
