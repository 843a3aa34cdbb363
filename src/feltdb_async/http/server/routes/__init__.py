"""The routes, by topic. Each module lists its own as `ROUTES`."""
