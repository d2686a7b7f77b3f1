"""A worker: one device, one compute process, and a DBOS executor that pulls tasks for them."""
