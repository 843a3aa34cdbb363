"""Tests of key order, values and range scans."""

import random
from contextlib import closing, suppress
from itertools import product
from typing import Any

import pytest

from feltdb_async.backends import Access, Batch, BlockingBackend, View, WouldBlock
from feltdb_async.backends.declarations import check_declarations
from feltdb_async.limits import MAX_BACKEND_KEY_BYTES, TARGET_READ_BYTES
from feltdb_async.testing.conformance.backend.base import BackendTestBase
from feltdb_async.testing.handle import FULL_KEY_RANGE, BackendHandle, read_contents

DECLARATIONS = "Broken rule: a backend declares name and location as str, and durable as bool."
ORDER = "Broken rule: keys are in plain byte order."
RANGE = "Broken rule: a scan returns the first `limit` pairs with start <= key < stop, descending if reversed."
PARTIAL_SCAN = "Broken rule: scan_some returns a prefix of scan's result, and stops early only at 1 MiB."
VALUES = "Broken rule: a read returns the bytes that were stored, and only None deletes."
LONG_KEYS = "Broken rule: every byte of a key or a range bound counts, however long their common prefix is."
DELETED_KEYS = "Broken rule: deleted keys do not count towards the limit of a scan."
SCAN_TYPES = "Broken rule: a scan returns a list of tuples of bytes, which stay valid after the view is closed."
FAST_PATHS = "Broken rule: get_nowait and view_nowait return the current data or raise WouldBlock."

# These keys detect signed byte comparison, NUL-terminated strings, collations and padding.
KEYS = [b"\x00", b"\x00\x00", b"\x01", b"B", b"a", b"a\x00", b"a ", b"ab", b"b", b"\x7f", b"\x80", b"\xff", b"\xff\xff"]


class DataTests(BackendTestBase):
    def test_backend_declares_name_location_and_durability(self, target: Any) -> None:
        declared = [type(getattr(target, name, None)) for name in ("name", "location", "durable")]
        assert declared == [str, str, bool], DECLARATIONS
        check_declarations(target)

    def test_keys_are_in_byte_order(self, handle: BackendHandle) -> None:
        keys = KEYS + [b"k" * (MAX_BACKEND_KEY_BYTES - 1) + last for last in (b"", b"\x00", b"\xff")]
        handle.store(dict.fromkeys(keys[::-2], b"v"))
        handle.store(dict.fromkeys(keys[-2::-2], b"v"))
        with handle.view() as view:
            assert [key for key, _ in view.scan(*FULL_KEY_RANGE, 100, False)] == sorted(keys), ORDER

    def test_scan_respects_range_and_limit(self, handle: BackendHandle) -> None:
        def check_view(view: View) -> Batch:
            bounds = [b"", b"\x00", b"a", b"a\x00", b"aa", b"\xff\xff", b"\xff\xff\x00"]
            for start, stop, limit, reverse in product(bounds, bounds[1:], (2, 100), (False, True)):
                expected = sorted(((key, key) for key in KEYS if start <= key < stop), reverse=reverse)[:limit]
                actual = view.scan(start, stop, limit, reverse)
                assert actual == expected, f"{RANGE} Called scan{start, stop, limit, reverse}."
            return {}

        handle.store({key: key for key in KEYS})
        with handle.view() as view:
            check_view(view)
        handle.turn(check_view)

    def test_long_keys_and_bounds_are_compared_in_full(self, handle: BackendHandle, access: Access) -> None:
        # The lengths surround the key limits of common stores, where a backend may truncate or hash.
        prefix_lengths = (250, 255, 480, 510, 511, 512, 767, 1024, MAX_BACKEND_KEY_BYTES - 2)
        prefixes = [b"%c" % index * length for index, length in enumerate(prefix_lengths, ord("a"))]
        suffixes = [b"", b"\x00", b"1", b"2", b"2\x00", b"3", b"5", b"6", b"\x80", b"\xff\xff"]
        stored = {prefix + suffix: b"%c" % prefix[0] + suffix for prefix in prefixes for suffix in suffixes}
        deleted = {prefix + b"4": b"deleted" for prefix in prefixes}
        handle.store({**stored, **deleted})
        handle.store(dict.fromkeys(deleted))
        handle.close()
        handle.open(access)

        def check_scan(view: View, start: bytes, stop: bytes, limit: int, reverse: bool) -> list[bytes]:
            expected = sorted((key for key in stored if start <= key < stop), reverse=reverse)[:limit]
            is_correct = view.scan(start, stop, limit, reverse) == [(key, stored[key]) for key in expected]
            assert is_correct, f"{LONG_KEYS} The bounds had {len(start)} and {len(stop)} bytes, {limit=}, {reverse=}."
            return expected

        with handle.view() as view:
            assert view.get([*stored, *deleted]) == [*stored.values(), *[None] * len(deleted)], LONG_KEYS
            for prefix, reverse in product(prefixes, (False, True)):
                check_scan(view, prefix + b"2", prefix + b"6", 100, reverse)
                check_scan(view, prefix + b"4", prefix + b"5", 100, reverse)
                # Page as the engine does, with each bound made from the last key.
                start, stop = prefix, prefix + b"\xff\xff\x00"
                while page := check_scan(view, start, stop, 3, reverse):
                    start, stop = (start, page[-1]) if reverse else (page[-1] + b"\x00", stop)

    def test_a_scan_skips_deleted_keys(self, handle: BackendHandle) -> None:
        keys = [b"%03d" % index for index in range(600)]
        handle.store(dict.fromkeys(keys, b"v"))
        handle.store(dict.fromkeys(keys[:298] + keys[302:]))
        with handle.view() as view:
            for reverse in False, True:
                expected = [(key, b"v") for key in sorted(keys[298:302], reverse=reverse)[:3]]
                assert view.scan(*FULL_KEY_RANGE, 3, reverse) == expected, DELETED_KEYS

    def test_a_scan_returns_bytes(self, handle: BackendHandle) -> None:
        handle.store({b"a": b"1", b"b": b"2" * 10_000})
        with handle.view() as view:
            for scan, reverse in product((view.scan, view.scan_some), (False, True)):
                # A memoryview or a bytearray equals the same bytes, so no comparison would reveal it.
                pairs = scan(*FULL_KEY_RANGE, 2, reverse)
                assert isinstance(pairs, list), SCAN_TYPES
                assert [tuple(map(type, pair)) for pair in pairs] == [(bytes, bytes)] * 2, SCAN_TYPES

    def test_scan_some_stops_early_only_at_the_byte_target(self, handle: BackendHandle) -> None:
        def check_view(view: View) -> Batch:
            for start, limit, reverse in product((b"", b"\x06"), (2, 100), (False, True)):
                all_pairs, partial_pairs = (
                    scan(start, b"\xff", limit, reverse) for scan in (view.scan, view.scan_some)
                )
                assert partial_pairs == all_pairs[: len(partial_pairs)], PARTIAL_SCAN
                assert (
                    partial_pairs == all_pairs or sum(len(value) for _, value in partial_pairs) >= TARGET_READ_BYTES
                ), PARTIAL_SCAN
            with suppress(WouldBlock):
                assert view.get_nowait([*stored]) == [*stored.values()], FAST_PATHS
            return {}

        stored = {b"%c" % n: b"%c" % n * (TARGET_READ_BYTES // 3 if n % 2 else 5) for n in range(1, 10)}
        handle.store({**stored})
        with handle.view() as view:
            check_view(view)
        handle.turn(check_view)

    def test_any_bytes_value_round_trips_and_only_none_deletes(self, handle: BackendHandle) -> None:
        stored = {b"empty": b"", b"bytes": bytes(range(256)), b"long": random.Random(0).randbytes(300_000)}
        handle.store({b"gone": b"1", b"empty": b"1"})
        handle.store({**stored, b"gone": None, b"never": None})
        keys = [b"long", b"gone", b"empty", b"bytes", b"never", b"empty"]
        with handle.view() as view:
            for actual in view.get(keys), handle.get(keys):
                assert actual == [stored.get(key) for key in keys], VALUES
                assert {type(value) for value in actual} == {bytes, type(None)}, VALUES
            assert view.get([]) == [], VALUES
            assert read_contents(view) == stored, VALUES

    def test_random_batches_match_a_dict_model(self, handle: BackendHandle) -> None:
        generator, expected = random.Random(0), dict[bytes, bytes]()
        keys = [number.to_bytes(2) for number in range(3000)]
        for size in 1, 2500, 0, 30, 2500:
            batch = {key: generator.choice([None, b"a", key]) for key in generator.sample(keys, size)}
            handle.store(batch)
            expected = {key: value for key, value in (expected | batch).items() if value is not None}
            assert handle.get(keys) == [expected.get(key) for key in keys], VALUES
        handle.compact()
        assert handle.read_contents() == expected, "Broken rule: compact changes no data."

    def test_nowait_reads_return_current_data(self, handle: BackendHandle) -> None:
        if not isinstance(backend := handle.backend, BlockingBackend):
            pytest.skip("The backend is not a BlockingBackend.")
        for value in b"1", b"", None, b"2":
            handle.store({b"a": value})
            with suppress(WouldBlock):
                assert backend.get_nowait(b"a") == value, FAST_PATHS
            with suppress(WouldBlock), closing(backend.view_nowait()) as view:
                assert view.get([b"a"]) == [value], FAST_PATHS
