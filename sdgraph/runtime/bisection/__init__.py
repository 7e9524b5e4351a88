"""Finds the operator that a backend fails on, works around it, and writes a reproducer for the backend's vendor.

Start with `recovery.py`, which handles an exception or a wrong result in the job's own process. After a crash or a
hang, the supervisor runs `standalone.py` in a new process instead. Both use `search.py`.
"""
