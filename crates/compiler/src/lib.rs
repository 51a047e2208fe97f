//! Passes from graph to graph. They run once for a graph, whatever its sizes turn out to be.
//!
//! A pass looks at one graph and leaves its regions as they are; [`everywhere`] takes it into them.

#![forbid(unsafe_code)]

mod byte_tables;
mod chunked_losses;
mod common;
mod dead_code;
mod decoders;
mod epilogues;
mod folding;
mod fusion;
mod half_weights;
mod layouts;
mod linear_layers;
mod partition;
mod piece;
mod probes;
mod quantizers;
mod rewrite;
mod rotary;
mod rounding;
mod simplify;
mod specialize;
mod stages;
mod tiled_updates;
mod unrolled;
mod uses;

pub use byte_tables::form_byte_tables;
pub use chunked_losses::chunk_losses;
pub use common::merge_common_nodes;
pub use dead_code::remove_dead_code;
pub use decoders::streamline_decoders;
pub use epilogues::{fuse_epilogues, is_integer_product, is_product};
pub use folding::{Evaluator, Folder, fold_constants};
pub use fusion::{LoopRules, fuse_loops};
pub use half_weights::pass_half_weights;
pub use layouts::choose_layouts;
pub use linear_layers::form_linear_layers;
pub use partition::{Devices, Part, Partition, alone, partition};
pub use piece::Piece;
pub use probes::{Probe, Probed, add_probes};
pub use quantizers::form_quantizers;
pub use rewrite::{Rewriter, everywhere, rewrite};
pub use rounding::{round_early, round_products};
pub use simplify::simplify;
pub use specialize::specialize;
pub use stages::Staging;
pub use tiled_updates::concatenate_updates;
pub use unrolled::{merge_accumulations, merge_projections};
pub use uses::Uses;
