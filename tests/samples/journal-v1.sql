PRAGMA user_version = 1;
CREATE TABLE requests (
    ended REAL NOT NULL, duration REAL, is_refusal INTEGER, id TEXT, conversation TEXT,
    status INTEGER, cache_reason TEXT, client TEXT, name TEXT, model TEXT, facts BLOB NOT NULL);
CREATE TABLE conversations (key TEXT PRIMARY KEY, used REAL, facts BLOB NOT NULL);
INSERT INTO requests VALUES (100, 1, 0, '0a1b', '2c3d', 200, 'new', 'curl', 'm', 'm',
    '{"id": "0a1b", "ended": 100, "duration": 1, "cache_reason": "new", "tokens": {"prompt": 12}}');
