"""An abstract interpreter that runs lowered test code and tracks one resource at a time.

A resource is one environment variable, the working directory, or the binding of `os.environ`. Start
with `execution.py` (how paths fork) and `write_log.py` (how writes are classified).
"""
