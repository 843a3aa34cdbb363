"""Models: conversion between instances of an application's types and stored values.

Invariant: after a typed write, what is stored, indexed and returned is what a read through the model gives.

pydantic does all validation. Its dump is not used, because that is made for output: it masks secrets, omits fields and
adds computed ones. Instead, `conversion` converts a value by field name, and `fields` consults pydantic's schema where
that is not enough. Each value is read back and compared before it is stored, so a type that this package converts
incorrectly is rejected instead of corrupted.

`codec` reads and writes whole values, `changes` and `merge` implement updates, and `operands` serves queries.
"""

from feltdb_async.extras import require_extra

with require_extra("models", "A model"):
    import pydantic  # noqa: F401
