"""The wire format that the HTTP server and the remote client share."""
