"""How results are presented, for the worker, the CLI and the pages alike. No database and no web framework."""
