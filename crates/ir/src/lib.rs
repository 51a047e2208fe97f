//! What a computation is, apart from running it: dtypes, symbolic sizes, primitives and graphs.

#![forbid(unsafe_code)]

pub mod encoding;

mod dtype;
mod error;
mod few;
mod graph;
mod literal;
mod op;
mod pattern;
mod scalar;
mod shape;
mod size;

pub use dtype::{DType, Kind, rounded_to_odd};
pub use error::{Error, ErrorKind, Result, Site};
pub use few::{Few, Outputs, map_outputs};
pub use graph::{Graph, GraphBuilder, ListOp, Node, NodeKind, Type, ValueId};
pub use literal::Literal;
pub use op::*;
pub use pattern::{GraphTerm, REACH, Term, number_of};
pub use scalar::Scalar;
pub use shape::{Axes, MOST_DIMENSIONS, Shape, TensorType};
pub use size::{Bindings, Formula, Size, Symbol, outgrown_sizes};
