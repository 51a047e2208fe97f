"""Text output that the command line, the demo and the profiler share."""
