"""State of the process and its threads: the default device, the gradient and autocast modes, forks and exit."""
