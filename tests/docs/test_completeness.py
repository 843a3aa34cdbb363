"""The manual lists every error code and HTTP route."""

import re

from feltdb_async import FeltDBError
from feltdb_async.http.server.app import ROUTES
from tests.support.doc_examples import ROOT


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def find_undocumented_errors(text):
    rows = set(re.findall(r"^\| `(\w+)` \| `(?:work\.)?(\w+)`[^|]*\| (\d+) \|", text, re.MULTILINE))

    def list_subclasses(error):
        return [error, *(it for child in error.__subclasses__() for it in list_subclasses(child))]

    return [
        error.code
        for error in list_subclasses(FeltDBError)
        if error.__module__.startswith("feltdb_async.")
        and "code" in vars(error)
        and (error.code, error.__name__, str(error.status)) not in rows
    ]


def test_every_error_code_is_listed_with_its_class_and_status():
    assert find_undocumented_errors(read_page("errors.md")) == []
    assert find_undocumented_errors(read_page("errors.md").replace("`KZL01`", "")) == ["KZL01"]
    assert find_undocumented_errors(read_page("errors.md").replace("| 404 |", "| 400 |")) == ["NOT_FOUND"]


def test_every_http_route_is_listed():
    text = read_page("formats/http.md").replace(" C/", " /v1/collections/{collection}/")
    listed = set(re.findall(r"(?:GET|PUT|POST|PATCH|DELETE) (/[^`?]+)", text))
    assert listed == {route.path for route in ROUTES}
