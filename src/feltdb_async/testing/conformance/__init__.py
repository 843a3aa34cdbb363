"""The conformance tests of the backend interface and of the database API."""
