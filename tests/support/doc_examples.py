"""Runs a page's Python examples as a reader would.

A block that starts an event loop is a whole program, and gets a process. The other blocks of a page share one
namespace and may await. Each function that they define reports its first call, so none passes by never running.
"""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import feltdb_async

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^( *)```(?:python|py)\b.*\n((?s:.*?))^\1```", re.MULTILINE)
_STARTS_A_LOOP = re.compile(r"^\s*(asyncio|trio|anyio)\.run\(", re.MULTILINE)
_COMMENT_OR_ADDRESS = re.compile(r"""  # .*|\b((?:https?|postgres|postgresql)://[^"'\s]+)""")


def list_example_pages():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    return [page for page in pages if _BLOCK.search(page.read_text(encoding="utf-8"))]


class Examples:
    def __init__(self, page, db):
        self._page = page
        self.names = {name: getattr(feltdb_async, name) for name in feltdb_async.__all__}
        self.never_called = set()
        self.names |= {"__name__": "example", "db": db, "_called": self.never_called.discard}
        self.placeholders = {}
        """Maps each address on the page to that of a server which the test started."""

    async def run(self):
        text = self._page.read_text(encoding="utf-8")
        for block in _BLOCK.finditer(text):
            source = textwrap.dedent(block[2])
            source = _COMMENT_OR_ADDRESS.sub(lambda it: self.placeholders[it[1]] if it[1] else it[0], source)
            # Blank lines in front give a traceback the page's own line numbers.
            source = "\n" * text.count("\n", 0, block.start(2)) + source
            if _STARTS_A_LOOP.search(source):
                _run_program(source)
            elif inspect.iscoroutine(running := eval(self._compile(source), self.names)):
                await running

    def _compile(self, source):
        tree = ast.parse(source, self._page)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self.never_called.add(label := f"{node.name}, line {node.lineno}")
                node.body.insert(0, ast.parse(f"_called({label!r})").body[0])
        return compile(tree, self._page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def _run_program(source):
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")
