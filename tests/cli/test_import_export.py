import json
import subprocess
import sys
from datetime import date, timedelta
from decimal import Decimal

import pytest

from feltdb_async import UniqueViolationError, export_records, import_records, open_db

ROWS = [{"n": 1, "name": "Zoë\u2028"}, {"n": 2, "name": "Bo"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def feltdb(tmp_path):
    def run_command(*arguments, text="", **options):
        command = [sys.executable, "-m", "feltdb_async.cli", *arguments]
        text = text.encode(errors="surrogateescape")
        result = subprocess.run(command, input=text, capture_output=True, cwd=tmp_path, **options)
        return result.returncode, (result.stderr or result.stdout).decode()

    return run_command


def export_values(feltdb):
    return {row["$id"]: row["$value"] for row in json.loads(feltdb("export", "db", "c", "--array")[1])}


async def iterate_chunks(text, size):
    for start in range(0, len(text), size):
        yield text[start : start + size]


@pytest.mark.parametrize("text", ["\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip(), json.dumps(ROWS, indent=2)])
def test_import_accepts_bom_crlf_and_indented_array(feltdb, text):
    assert feltdb("import", "db", "c", "-", "--id", "n", text=text)[0] == 0
    assert export_values(feltdb) == {"1": ROWS[0], "2": ROWS[1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES + '{"n": 3\n{"n": 4}', "Line 3: This is not JSON"),
        (LINES + '\n{"n": 1.0}', "Line 4: The id '1' is already on line 1."),
        (LINES + '{"n": true}', "Line 3: An id must be"),
        (LINES + '{"m": 3}', "Line 3: There is no field 'n'"),
        (LINES + '{"n": "\udce9"}', "Line 3: The text does not fit its encoding"),
        (json.dumps(ROWS, indent=2)[:-1], 'Line 10: Expected "," or "]"'),
    ],
)
def test_import_error_reports_line_and_imported_count(feltdb, text, message):
    code, output = feltdb("import", "db", "c", "-", "--id", "n", text=text)
    assert code == 1 and message in output and "2 added" in output and output.count("\n") == 1


def test_import_without_ids_is_idempotent_and_overwrites_nothing(feltdb):
    assert feltdb("import", "db", "c", "-", text='{"a":1}\n{"a":1}\noops')[0] == 1
    assert "1 added, 0 replaced, 2 already" in feltdb("import", "db", "c", "-", text='\n{"a":1}\n{"a":1}\n{"a":2}')[1]
    feltdb("import", "db", "c", "-", text='{"a":3}')
    assert sorted(value["a"] for value in export_values(feltdb).values()) == [1, 1, 2, 3]


def test_import_of_missing_file_creates_no_store(feltdb, tmp_path):
    assert "FILE_ERROR" in feltdb("import", "db", "c", "missing.jsonl")[1]
    assert not list(tmp_path.iterdir())


def test_failed_export_preserves_existing_file(feltdb, tmp_path):
    resource = pytest.importorskip("resource")
    feltdb("import", "db", "c", "-", text=json.dumps({"text": "\0" * 500_000}))
    (tmp_path / "out").write_text("old")
    assert "NOT_FOUND" in feltdb("export", "db", "typo", "out")[1]
    limit = 2_500_000, 2_500_000
    _, output = feltdb("export", "db", "c", "out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert "FILE_ERROR" in output
    assert (tmp_path / "out").read_text() == "old" and not list(tmp_path.glob("*.partial"))


@pytest.mark.anyio
@pytest.mark.parametrize("array", [False, True])
async def test_export_round_trips_with_any_chunk_size(array):
    value = {"$id": "x", "$value": {"$felt.date": [date(2020, 1, 2), Decimal("1.10"), b"\0", -1e-7, False, "\x01😀"]}}
    async with open_db("memory://") as db:
        first = await db.collection("c").put("a", value, ttl=3600)
        await db.collection("c").put("b", {})
        text = "".join([chunk async for chunk in export_records(db, "c", array=array)])
        for size in range(1, len(text)):
            await import_records(db, f"c{size}", iterate_chunks(text, size))
            a, b = await db.collection(f"c{size}").get_many(["a", "b"])
            assert (a.value, b.value, b.expires_at) == (value, {}, None)
            assert abs(a.expires_at - first.expires_at) < timedelta(minutes=1)


@pytest.mark.anyio
async def test_import_reports_rejected_record_and_resumes_after_correction():
    async with open_db("memory://") as db:
        await db.collection("c").create_index("u", unique=True)
        await db.collection("c").put("0", {"u": "old"})
        text = "".join(f'{{"n":{n},"u":{n}}}\n' for n in range(1500))
        with pytest.raises(UniqueViolationError, match=r"Line 1,201: .* 1,199 added, 1 replaced"):
            await import_records(db, "c", iterate_chunks(text.replace('"u":1200', '"u":5'), 999), id_field="n")
        result = await import_records(db, "c", iterate_chunks(text, 999), id_field="n")
        assert (result.added, result.replaced, result.unchanged) == (300, 0, 1200)
