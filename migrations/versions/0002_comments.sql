COMMENT ON TABLE bgops.alembic_version IS
    'The revision of the oldest program that may use this schema. The view schema_version has the real revision.';
COMMENT ON TABLE bgops.control IS 'One row, with the switch of pause --all and the settings that a config stores.';
COMMENT ON TABLE bgops.transitions IS 'Every change of status that is allowed, and why it happens.';
COMMENT ON TABLE bgops.partitions IS 'New operations go to the partition with the highest number.';
COMMENT ON TABLE bgops.background_operation_workers IS
    'Operations. No foreign key joins the partitioned tables, because dropping a partition would then take more locks. '
    'All rows of one operation have the same partition instead, and are dropped together.';
COMMENT ON COLUMN bgops.background_operation_workers.due_at IS
    'What the pick orders by. It is NULL while the operation has a slot, is behind another, or needs a person.';
COMMENT ON COLUMN bgops.background_operation_workers.handler IS 'What a runner must have imported to pick it.';
COMMENT ON COLUMN bgops.background_operation_workers.defaults IS 'Pacing from the config that it was queued under.';
COMMENT ON COLUMN bgops.background_operation_workers.bounded IS 'Whether its range has been fixed. Its jobs hold the range.';
COMMENT ON COLUMN bgops.background_operation_workers.paused_by IS 'person, interrupt, canary or predecessor.';
COMMENT ON TABLE bgops.background_operation_jobs IS
    'A job covers the keys above after_key, up to and including last_key, and is done up to cursor_key.';
COMMENT ON COLUMN bgops.background_operation_jobs.status IS '0 pending, 2 waiting, 3 succeeded, 4 failed.';
COMMENT ON TABLE bgops.events IS 'Who did what. Of the routine events, which runners cause, only the latest are kept.';
COMMENT ON TABLE bgops.samples IS 'An operation''s totals over time. The latest says when it last made progress.';
COMMENT ON TABLE bgops.dropped_totals IS
    'One row, with what the jobs of dropped partitions had done, so that the counters in the metrics never go down.';
COMMENT ON TABLE bgops.identities IS
    'What has been queued before, kept for good. outcome and operation are filled in when the partition is dropped.';
COMMENT ON COLUMN bgops.pools.wanted_at IS 'When a runner last had due work and found no free slot.';
COMMENT ON TABLE bgops.slots IS
    'A slot counts until its row is deleted, either by its holder or, once it has expired, by any runner.';
COMMENT ON TABLE bgops.runners IS 'Live runners, so that an operation can say when none of them could work it.';
COMMENT ON COLUMN bgops.runners.operation_ids IS 'The only operations that it works, or NULL for any.';
COMMENT ON COLUMN bgops.marks.key IS 'A registry item''s key, or a hash of a reconciler''s scope.';
COMMENT ON COLUMN bgops.marks.operation_id IS 'The sweep that made the mark.';
COMMENT ON COLUMN bgops.registries.source IS 'The source whose existing items have been queued for registering.';
COMMENT ON TABLE bgops.followed IS 'A cursor over an event table, and the ids below it that may still commit.';
