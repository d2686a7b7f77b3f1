"""Python runs this first in every process that the tests start, as tests/conftest.py puts this folder on its path."""

import gc

# By default the collector runs after every 700 new objects, which is a third of the time that importing torch takes.
gc.set_threshold(50_000)
