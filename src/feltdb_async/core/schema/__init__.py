"""The stored layout: keys, rows, metadata, the catalog, contracts and index entries."""
