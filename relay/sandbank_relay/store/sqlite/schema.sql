-- Times are milliseconds since 1970. The `due` of a session or an inbox is never later than the
-- first deadline inside it, so no message needs a timer or an index entry for its deadline.

CREATE TABLE sessions (
    id    INTEGER PRIMARY KEY,
    name  TEXT NOT NULL UNIQUE,
    clock INTEGER NOT NULL DEFAULT 0,
    used  INTEGER NOT NULL,
    due   INTEGER
);

CREATE TABLE tallies (
    session   INTEGER NOT NULL,
    kind      TEXT NOT NULL,
    count     INTEGER NOT NULL CHECK (count >= 0),
    size      INTEGER NOT NULL CHECK (size >= 0),
    forgotten INTEGER NOT NULL,
    PRIMARY KEY (session, kind)
) WITHOUT ROWID;

CREATE TABLE records (
    session INTEGER NOT NULL,
    kind    TEXT NOT NULL,
    key     TEXT NOT NULL,
    version INTEGER NOT NULL,
    written INTEGER NOT NULL,
    due     INTEGER,
    value   BLOB NOT NULL,
    UNIQUE (session, kind, key)
);
CREATE INDEX records_by_version ON records (session, kind, version);
CREATE INDEX records_by_due ON records (session, due) WHERE due IS NOT NULL;

CREATE TABLE events (
    session INTEGER NOT NULL,
    seq     INTEGER NOT NULL,  -- of the last one in the block
    count   INTEGER NOT NULL,
    size    INTEGER NOT NULL,
    block   BLOB NOT NULL,     -- MessagePack: [[seq, at, kind, agent, data], ...]
    UNIQUE (session, seq)
);

-- Commits whose effects are not yet in the other tables; see journal.py.
CREATE TABLE journal (
    id    INTEGER PRIMARY KEY,  -- the session's id times 2^20, plus a serial number
    at    INTEGER NOT NULL,
    steps BLOB NOT NULL
);

CREATE TABLE inboxes (
    id      INTEGER PRIMARY KEY,
    session INTEGER NOT NULL,
    name    TEXT NOT NULL,
    nonce   TEXT NOT NULL,
    sealed  INTEGER NOT NULL DEFAULT 0,
    normal  INTEGER NOT NULL DEFAULT 0 CHECK (normal >= 0),
    steer   INTEGER NOT NULL DEFAULT 0 CHECK (steer >= 0),
    size    INTEGER NOT NULL DEFAULT 0 CHECK (size >= 0),
    keys    INTEGER NOT NULL DEFAULT 0,  -- how many idempotency keys its agent has used
    top_key TEXT NOT NULL DEFAULT '',   -- the highest of those keys, by length and then by text
    due     INTEGER,
    budget  INTEGER CHECK (budget >= 0),  -- how many more messages its agent may send
    UNIQUE (session, name)
);

CREATE TABLE messages (
    inbox   INTEGER NOT NULL,
    steer   INTEGER NOT NULL,
    id      INTEGER NOT NULL,
    at      INTEGER NOT NULL,
    attempt INTEGER NOT NULL,  -- deliveries so far
    hidden  INTEGER,           -- until when it is leased or delayed
    owner   TEXT,              -- who holds the lease; nobody after a nack
    expires INTEGER,
    body    BLOB NOT NULL,
    UNIQUE (inbox, steer, id)
);

CREATE TABLE idempotency_keys (
    inbox  INTEGER NOT NULL,
    key    TEXT NOT NULL,
    number INTEGER NOT NULL,
    at     INTEGER NOT NULL,
    stamp  INTEGER NOT NULL,
    result BLOB,
    PRIMARY KEY (inbox, key)
) WITHOUT ROWID;
