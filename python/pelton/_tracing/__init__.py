"""What operations, layers and optimizers need in order to run inside a trace. `_jit` builds the tracer on top."""
