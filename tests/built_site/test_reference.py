"""Tests that the built manual documents every public name. `make docs` builds it and then runs them.

The reference has an anchor only for a name with a docstring. Any other name must appear in that page's text.
"""

import inspect
import re
from functools import cached_property

import click
import pytest

import feltdb_async
from feltdb_async import FeltDBError, backends, http, sync, testing, work
from feltdb_async.cli.commands import feltdb
from tests.support.doc_examples import ROOT

MODULES = [feltdb_async, backends, http, sync, testing, work]
# These need an extra, so `__all__` leaves them out.
LAZY_EXPORTS = {feltdb_async: ["Postgres"], testing: ["BackendContract", "DatabaseContract"]}


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@pytest.fixture
def anchors():
    html = "".join((ROOT / "site" / name).read_text(encoding="utf-8") for name in ("reference.html", "cli.html"))
    return set(re.findall(r'<h\d id="([^"]+)"', html))


def collect_exports():
    return {
        f"{it.__name__}.{name}": getattr(it, name)
        for it in MODULES
        for name in [*it.__all__, *LAZY_EXPORTS.get(it, ())]
    }


def is_error(value):
    return inspect.isclass(value) and issubclass(value, FeltDBError)


def list_methods(value):
    if not inspect.isclass(value) or value.__name__ in LAZY_EXPORTS[testing]:  # The kit's methods are tests.
        return []
    members = {name: inspect.getattr_static(value, name) for name in dir(value) if not name.startswith("_")}
    return [name for name, it in members.items() if is_method(it)]


def is_method(member):
    if isinstance(member, property):  # An unsupported method is a property that only raises AttributeError.
        return not member.fget.__qualname__.startswith("_make_unsupported_method.")
    return inspect.isfunction(member) or isinstance(member, cached_property | classmethod | staticmethod)


def find_undocumented_names(anchors):
    exports = collect_exports()
    names_in_text = set(re.findall(r"`([\w.]+)`", read_page("reference.md")))
    errors = set(re.findall(r"`(?:work\.)?(\w+Error)`", read_page("errors.md")))

    def has_method(value, method):
        owners = [(path, it) for path, it in exports.items() if it in value.__mro__]
        return any(f"{path}.{method}" in anchors or f"{it.__name__}.{method}" in names_in_text for path, it in owners)

    missing = []
    for path, value in exports.items():
        aliases = {alias for alias, it in exports.items() if it is value}
        if not aliases & anchors and path.rpartition(".")[2] not in (errors if is_error(value) else names_in_text):
            missing.append(path)
        missing += [f"{path}.{method}" for method in list_methods(value) if not has_method(value, method)]
    return missing


def find_undocumented_commands(anchors, command=feltdb, path="feltdb"):
    missing = [] if command.help and path in anchors else [path]
    for name, child in getattr(command, "commands", {}).items():
        missing += find_undocumented_commands(anchors, child, f"{path}-{name}")
    return missing


def test_every_public_name_and_command_is_documented(anchors, monkeypatch):
    assert find_undocumented_names(anchors) == []
    assert find_undocumented_commands(anchors) == []

    monkeypatch.setattr(work, "__all__", [*work.__all__, "novelty"])
    monkeypatch.setattr(work, "novelty", print, raising=False)
    monkeypatch.setattr(work.Queue, "shuffle", lambda self: None, raising=False)
    monkeypatch.setitem(feltdb.commands["keys"].commands, "rotate", click.Command("rotate"))
    assert find_undocumented_names(anchors) == ["feltdb_async.work.Queue.shuffle", "feltdb_async.work.novelty"]
    assert find_undocumented_commands(anchors) == ["feltdb-keys-rotate"]
