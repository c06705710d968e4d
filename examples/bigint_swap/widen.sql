ALTER TABLE accounts ALTER id TYPE bigint;
ALTER TABLE events ALTER account_id TYPE bigint;
ALTER SEQUENCE accounts_id_seq AS bigint;
