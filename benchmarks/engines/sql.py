"""The schema and settings that aiosqlite and apsw share."""

# In WAL mode only synchronous=FULL flushes at each commit. On macOS a flush also needs fullfsync.
# An exclusive lock saves taking and releasing file locks in every statement.
SETUP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA cache_size = -65536;
    PRAGMA mmap_size = 268435456;
    CREATE TABLE IF NOT EXISTS records (id TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
"""
PUT = "INSERT OR REPLACE INTO records VALUES (?, ?)"
GET = "SELECT value FROM records WHERE id = ?"
SCAN = "SELECT value FROM records WHERE id >= ? ORDER BY id LIMIT ?"
# One statement is atomic, and one trip to the thread. Each engine registers the function.
INCREMENT = "UPDATE records SET value = incremented(value) WHERE id = ?"

# For several processes: locks are released after each commit, and a writer waits for the write lock.
SHARED_SETUP = "PRAGMA busy_timeout = 60000;" + SETUP.replace("locking_mode = EXCLUSIVE", "locking_mode = NORMAL")
