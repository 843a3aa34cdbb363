"""The remote client, which implements the store interface over HTTP."""
