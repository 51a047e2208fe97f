"""Branches and loops that a trace records as such, instead of following one path through them."""
