"""The semantics of records, transactions and queries. Nothing in this package performs I/O."""
