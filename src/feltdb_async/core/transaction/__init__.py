"""The execution of write requests: validation, constraints, and the entries that a commit writes."""
