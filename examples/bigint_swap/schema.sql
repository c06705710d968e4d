CREATE TABLE accounts (id serial PRIMARY KEY, name text NOT NULL);
CREATE TABLE events (id serial PRIMARY KEY, account_id int NOT NULL REFERENCES accounts, body text);
CREATE INDEX ON events (account_id);
INSERT INTO accounts (name) SELECT 'account ' || n FROM generate_series(1, 12000) n;
INSERT INTO events (account_id, body) SELECT id, 'signed up' FROM accounts;
SELECT setval('accounts_id_seq', 2000000000);
