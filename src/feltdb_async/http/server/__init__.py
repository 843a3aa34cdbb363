"""The HTTP server: authentication, authorization and routes."""
