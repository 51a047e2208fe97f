//! The operators that read an image between its pixels.

use pelton_ops::resize::Mode::{Cubic, Linear, Nearest};
use pelton_ops::sampling::{self, Padding};

use super::prelude::*;

pub const OPERATORS: &[Operator] = &[op("AffineGrid", 2..=2, affine_grid), op("GridSample", 2..=2, grid_sample)];

fn grid_sample(a: &Attributes<'_>) -> Lowering {
    let about_middles = a.flag("align_corners");
    let paddings =
        [("zeros", Padding::Zeros), ("border", Padding::Border), ("reflection", Padding::Reflection { about_middles })];
    let modes = [("linear", Linear), ("bilinear", Linear), ("nearest", Nearest), ("cubic", Cubic), ("bicubic", Cubic)];
    let (padding, mode) = (a.choice("padding_mode", &paddings), a.choice("mode", &modes));
    one(move |c| sampling::grid_sample(&c.tensor(0)?, &c.tensor(1)?, mode, padding, about_middles))
}

fn affine_grid(a: &Attributes<'_>) -> Lowering {
    let aligns_corners = a.flag("align_corners");
    one(move |c| sampling::affine_grid(&c.tensor(0)?, &c.sizes(1)?, aligns_corners))
}
