-- name: find_session
SELECT id, clock, used, due FROM sessions WHERE name = ?;

-- name: add_session
INSERT INTO sessions (name, used) VALUES (?, ?);

-- name: save_session
UPDATE sessions SET clock = ?, used = ?, due = ? WHERE id = ?;

-- name: count_sessions
SELECT count(*) FROM sessions;

-- name: list_sessions
SELECT name FROM sessions WHERE name > ? ORDER BY name LIMIT ?;

-- name: due_sessions
SELECT name FROM sessions WHERE due <= ?;

-- name: unused_sessions
SELECT id, name FROM sessions WHERE used < ? ORDER BY used LIMIT ?;

-- name: drop_session
DELETE FROM messages WHERE inbox IN (SELECT id FROM inboxes WHERE session = ?);
DELETE FROM idempotency_keys WHERE inbox IN (SELECT id FROM inboxes WHERE session = ?);
DELETE FROM inboxes WHERE session = ?;
DELETE FROM events WHERE session = ?;
DELETE FROM records WHERE session = ?;
DELETE FROM tallies WHERE session = ?;
DELETE FROM sessions WHERE id = ?;

-- name: postpone_records
UPDATE records SET due = due + :length WHERE due IS NOT NULL AND due > :start;

-- name: postpone_leases
UPDATE messages SET hidden = hidden + :length
WHERE inbox IN (SELECT id FROM inboxes WHERE due IS NOT NULL)
AND owner IS NOT NULL AND hidden > :start;

-- name: postpone_keys
UPDATE idempotency_keys SET at = at + :length
WHERE inbox IN (
    SELECT inboxes.id FROM inboxes JOIN sessions ON sessions.id = session
    WHERE used > :start - :keys
) AND at > :start - :keys;

-- name: postpone_claim_keys
UPDATE records SET written = written + :length
WHERE session IN (SELECT id FROM sessions WHERE used > :start - :keys)
AND kind = 'claim_key' AND written > :start - :keys;

-- name: load_tallies
SELECT kind, count, size, forgotten FROM tallies WHERE session = ?;

-- name: save_tally
INSERT OR REPLACE INTO tallies VALUES (?, ?, ?, ?, ?);

-- name: add_journal
INSERT INTO journal VALUES (?, ?, ?);

-- name: read_journal
SELECT at, steps FROM journal WHERE id >= ? AND id < ? ORDER BY id;

-- name: clear_journal
DELETE FROM journal WHERE id >= ? AND id < ?;

-- name: journalled_sessions
SELECT name FROM sessions WHERE id IN (SELECT id >> 20 FROM journal);

-- name: add_events
INSERT INTO events VALUES (?, ?, ?, ?, ?);

-- name: read_events
SELECT block FROM events WHERE session = ? AND seq > ? ORDER BY seq;

-- name: oldest_events
SELECT seq, count, size FROM events WHERE session = ? ORDER BY seq;

-- name: forget_events
DELETE FROM events WHERE session = ? AND seq <= ?;

-- name: get_record
SELECT kind, key, version, written, due, value FROM records
WHERE session = ? AND kind = ? AND key = ?;

-- name: record_version_and_size
SELECT version, length(value) FROM records WHERE session = ? AND kind = ? AND key = ?;

-- name: put_record
INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?);

-- name: set_record_due
UPDATE records SET due = ? WHERE session = ? AND kind = ? AND key = ?;

-- name: delete_record
DELETE FROM records WHERE session = ? AND kind = ? AND key = ?;

-- name: scan_records
SELECT kind, key, version, written, due, value FROM records
WHERE session = ? AND kind = ? AND key >= ? AND key < ? || x'ff' ORDER BY key LIMIT ?;

-- name: record_keys
SELECT key FROM records WHERE session = ? AND kind = ? AND key >= ? AND key < ? || x'ff'
ORDER BY key;

-- name: records_since
SELECT kind, key, version, written, due, value FROM records INDEXED BY records_by_version
WHERE session = ? AND kind = ? AND version > ? AND key >= ? AND key < ? || x'ff'
ORDER BY version LIMIT ?;

-- name: due_records
SELECT kind, key, version, written, due, value FROM records
WHERE session = ? AND due <= ? ORDER BY due LIMIT ?;

-- name: next_record_due
SELECT min(due) FROM records WHERE session = ? AND due IS NOT NULL;

-- name: oldest_records
SELECT version, length(value) FROM records WHERE session = ? AND kind = ? ORDER BY version;

-- name: forget_records
DELETE FROM records WHERE session = ? AND kind = ? AND version <= ?;

-- name: load_inboxes
SELECT id, name, nonce, sealed, normal, steer, size, keys, top_key, due, budget FROM inboxes
WHERE session = ?;

-- name: add_inbox
INSERT INTO inboxes (session, name, nonce) VALUES (?, ?, ?);

-- name: save_inbox
UPDATE inboxes
SET nonce = ?, sealed = ?, normal = ?, steer = ?, size = ?, keys = ?, top_key = ?, due = ?,
    budget = ?
WHERE id = ?;

-- name: drop_inbox
DELETE FROM idempotency_keys WHERE inbox = ?;
DELETE FROM inboxes WHERE id = ?;

-- name: delete_message_by_id
DELETE FROM messages WHERE inbox = ? AND steer = ? AND id = ?;

-- name: put_message
INSERT OR REPLACE INTO messages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: first_message
SELECT at FROM messages WHERE inbox = ? AND steer = ? ORDER BY id LIMIT 1;

-- name: ready_messages
SELECT id, at, steer, attempt + 1, body FROM messages
WHERE inbox = ? AND steer = ? AND id BETWEEN ? AND ? AND hidden IS NULL ORDER BY id LIMIT ?;

-- name: waiting_messages
SELECT id FROM messages WHERE inbox = ? AND steer = ? AND owner IS NULL ORDER BY id LIMIT ?;

-- name: lease_ready_messages
UPDATE messages SET attempt = attempt + 1, hidden = ?, owner = ?
WHERE inbox = ? AND steer = ? AND id BETWEEN ? AND ? AND hidden IS NULL;

-- name: delete_ready_messages
DELETE FROM messages WHERE inbox = ? AND steer = ? AND id BETWEEN ? AND ? AND hidden IS NULL;

-- name: count_leases
SELECT owner, steer, count(*) FROM messages WHERE inbox = ? AND owner IS NOT NULL GROUP BY 1, 2;

-- name: owned_messages
SELECT id, at, steer, attempt, body FROM messages WHERE rowid IN (
    SELECT rowid FROM messages WHERE inbox = ? AND owner = ? AND id > ? ORDER BY id LIMIT ?
) ORDER BY id;

-- name: ack_messages
DELETE FROM messages WHERE inbox = ? AND steer IN (0, 1) AND id IN (SELECT value FROM json_each(?))
RETURNING id, steer, owner, length(body);

-- name: extend_leases
UPDATE messages SET hidden = ?
WHERE inbox = ? AND steer IN (0, 1) AND id IN (SELECT value FROM json_each(?))
AND owner IS NOT NULL;

-- name: messages_by_id
SELECT rowid, id, steer, owner, attempt, expires FROM messages
WHERE inbox = ? AND steer IN (0, 1) AND id IN (SELECT value FROM json_each(?)) ORDER BY id;

-- name: leases_of_owner
SELECT rowid, id, steer, owner, attempt, expires FROM messages WHERE inbox = ? AND owner = ?
ORDER BY id;

-- name: all_leases
SELECT rowid, id, steer, owner, attempt, expires FROM messages
WHERE inbox = ? AND owner IS NOT NULL ORDER BY id;

-- name: all_messages
SELECT rowid, id, steer, owner, attempt, expires FROM messages WHERE inbox = ? ORDER BY id;

-- name: due_messages
SELECT rowid, id, steer, owner, attempt, expires FROM messages
WHERE inbox = ? AND coalesce(hidden, expires) <= ? ORDER BY id;

-- name: next_message_due
SELECT min(coalesce(hidden, expires)) FROM messages WHERE inbox = ?;

-- name: disown_message
UPDATE messages SET hidden = ?, owner = NULL WHERE rowid = ?;

-- name: delete_message
DELETE FROM messages WHERE rowid = ? RETURNING at, body;

-- name: find_key
SELECT stamp, result FROM idempotency_keys WHERE inbox = ? AND key = ? AND number > ? AND at > ?;

-- name: add_key
INSERT OR REPLACE INTO idempotency_keys VALUES (?, ?, ?, ?, ?, ?);

-- name: add_keys
INSERT OR REPLACE INTO idempotency_keys
SELECT ?, value, ? + key, ?, ? + key, NULL FROM json_each(?);

-- name: forget_keys
DELETE FROM idempotency_keys WHERE inbox = ? AND number <= ?;
