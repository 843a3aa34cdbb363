import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "guarantees.md").read_text(encoding="utf-8")
CITATION = re.compile(r"`(test_\w+)`")


def test_every_test_that_the_guarantees_cite_exists():
    sources = [*ROOT.glob("tests/**/test_*.py"), *ROOT.glob("src/feltdb_async/testing/**/*.py")]
    code = "\n".join(source.read_text(encoding="utf-8") for source in sources)
    cited = set(CITATION.findall(PAGE))
    assert cited
    assert cited - set(re.findall(r"^ *(?:async )?def (test_\w+)", code, re.MULTILINE)) == set()


def test_every_claim_cites_a_test():
    tables = re.findall(r"^\| claim .*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    assert tables
    assert [claim for table in tables for claim in table.splitlines() if not CITATION.search(claim)] == []
