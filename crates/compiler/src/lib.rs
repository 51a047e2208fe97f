//! Passes from graph to graph. They run once for a graph, whatever its sizes turn out to be.

#![forbid(unsafe_code)]
