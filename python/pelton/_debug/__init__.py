"""Debugging tools: the profiler, dumps of operations and their replay, and anomaly detection."""
