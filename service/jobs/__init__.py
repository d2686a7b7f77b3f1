"""The life of a job, as changes to its rows.

A job holds no thread and no device. Whenever something happens to it, `scheduling.advance` runs as a step of a DBOS
workflow, reads the tables, and queues what comes next.
"""
