"""The encodings of values, sort keys, identifiers, field paths and times."""
