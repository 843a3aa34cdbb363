"""The sync server, which validates pushed mutations and serves pulls."""
