-- Operations that have ended no longer refer to their tables; bgops.set_status says why. Nothing else writes these
-- rows, so this is done before the locks are taken.
UPDATE bgops.background_operation_workers SET relation = 0, family = '{}' WHERE finished_at IS NOT NULL;
