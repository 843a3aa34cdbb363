"""The sync client, which queues local writes and applies the server's changes."""
