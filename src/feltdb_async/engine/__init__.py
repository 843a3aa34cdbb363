"""The asynchronous layer around `core`: the commit actor, reads and background maintenance over one backend."""
