//! Convolutions and pooling.

use pelton_ir::{Convolution, DType, Pooling, Shape, Size, Sliding, Span, TensorType, Window};

use super::builder::Attribute;
use super::layers::{unsigned, unsigned_zero};
use super::wire::Wire;

fn geometry(axes: &[Sliding], kernel: &[Size]) -> Vec<Attribute> {
    let pads = axes.iter().map(|axis| axis.pad_before).chain(axes.iter().map(|axis| axis.pad_after));
    let mut attributes = vec![
        Attribute::counts("strides", axes.iter().map(|axis| axis.stride)),
        Attribute::counts("dilations", axes.iter().map(|axis| axis.dilation)),
        Attribute::counts("pads", pads),
    ];
    let known = kernel.iter().map(Size::known).collect::<Result<Vec<_>, _>>();
    attributes.extend(known.map(|lens| Attribute::counts("kernel_shape", lens)));
    attributes
}

/// The operands are the input, the weight and perhaps the bias.
fn convolve<'a>(op: &str, operands: &[Wire<'a>], conv: &Convolution, more: Vec<Attribute>, shape: Shape) -> Wire<'a> {
    let mut attributes = geometry(&conv.axes, &operands[1].shape()[2..]);
    attributes.extend(more.into_iter().chain([Attribute::int("group", conv.groups as i64)]));
    let computable: Vec<_> = operands.iter().map(|operand| operand.computable()).collect();
    computable[0].apply(op, &computable[1..], attributes, shape).cast(operands[0].dtype())
}

pub(super) fn conv<'a>(operands: &[Wire<'a>], conv: &Convolution, shape: &Shape) -> Wire<'a> {
    convolve("Conv", operands, conv, Vec::new(), shape.clone())
}

pub(super) fn integer_conv<'a>(
    [x, weight, zero, bias]: [Wire<'a>; 4],
    conv: &Convolution,
    ty: &TensorType,
) -> Wire<'a> {
    let mut attributes = geometry(&conv.axes, &weight.shape()[2..]);
    attributes.push(Attribute::int("group", conv.groups as i64));
    let operands = [unsigned(x), unsigned(weight), unsigned(zero), unsigned_zero(weight)];
    let along_channels: Shape = ty.shape[1..2].iter().chain(conv.axes.iter().map(|_| &Size::ONE)).collect();
    x.builder.node("ConvInteger", &operands, attributes, ty.clone()) + bias.reshape(along_channels)
}

pub(super) fn conv_transpose<'a>(operands: &[Wire<'a>], conv: &Convolution, shape: &Shape) -> Wire<'a> {
    let (given, kernel) = (operands[0].shape(), operands[1].shape());
    let (mut conv, mut longer, mut extras) = (conv.clone(), shape.clone(), Vec::new());
    for (axis, sliding) in (2..).zip(&mut conv.axes) {
        let spread = (&given[axis] - 1) * Size::from(sliding.stride) + sliding.reach(&kernel[axis]);
        let uncut = spread - Size::from(sliding.pad_before);
        // How far the result runs past the last tap may be symbolic. It then runs as far as it can, and is cut.
        extras.push((&shape[axis] + Size::from(sliding.pad_after) - &uncut).known().unwrap_or_else(|_| {
            (sliding.pad_after, longer[axis]) = (0, uncut + Size::from(sliding.stride - 1));
            sliding.stride - 1
        }));
    }
    let more = vec![Attribute::counts("output_padding", extras)];
    convolve("ConvTranspose", operands, &conv, more, longer).slice(&Window::whole(shape))
}

/// A convolution of `x` by `y` in which the batch is the channels, and strides and dilations change places.
pub(super) fn conv_weight_grad<'a>(x: Wire<'a>, y: Wire<'a>, conv: &Convolution, shape: &Shape) -> Wire<'a> {
    let (own, groups, rank) = (x.shape(), Size::from(conv.groups), x.rank());
    let grouped = x.reshape(own.spliced(1..2, &[groups.clone(), shape[1].clone()])).swap_axes(0, 2);
    let operands = [grouped.reshape(grouped.shape().merged(1..3)), y.swap_axes(0, 1)];
    let mut swapped = conv.clone();
    swapped.axes.iter_mut().for_each(|axis| std::mem::swap(&mut axis.stride, &mut axis.dilation));
    let taps = Sliding::positions(&swapped.axes, &own[2..], &y.shape()[2..]);
    let taps = match taps {
        Ok(taps) => [&shape[1], &shape[0]].into_iter().chain(taps.iter()).collect(),
        Err(error) => return x.builder.refuse(error, TensorType::new(x.dtype(), shape.clone())),
    };
    let weight = convolve("Conv", &operands, &swapped, Vec::new(), taps).swap_axes(0, 1);
    (2..rank).fold(weight, |weight, axis| weight.narrow(axis, Span::new(Size::ZERO, &shape[axis])))
}

/// The maxima and their positions, each from a node of its own, since the positions make a runtime slow.
pub(super) fn max_pool<'a>(x: Wire<'a>, pooling: &Pooling, shape: &Shape) -> Vec<Wire<'a>> {
    let (builder, dtype, kernel) = (x.builder, x.dtype(), pooling.kernel.iter().copied().collect::<Shape>());
    let space = Shape::from(&x.shape()[2..]);
    let mut x = if dtype.is_float() { x.computable() } else { x.cast(DType::F64) };
    let (mut axes, mut origins) = (pooling.axes.clone(), None);
    // ONNX Runtime refuses padding that is as long as the kernel, even where that is dilated.
    if axes.iter().zip(&pooling.kernel).any(|(axis, &taps)| axis.pad_before.max(axis.pad_after) >= taps) {
        let widths = |leading: usize| -> Vec<Size> {
            let side = |pick: fn(&Sliding) -> usize| std::iter::repeat_n(0, leading).chain(axes.iter().map(pick));
            side(|axis| axis.pad_before).chain(side(|axis| axis.pad_after)).map(Size::from).collect()
        };
        x = x.pad(&widths(2), f64::NEG_INFINITY.into());
        origins = Some(builder.iota(&space.element_count()).reshape(space).pad(&widths(0), 0.into()).flat());
        axes.iter_mut().for_each(|axis| (axis.pad_before, axis.pad_after) = (0, 0));
    }
    let maxima = x.apply("MaxPool", &[], geometry(&axes, &kernel), shape.clone());
    let both = [x.dtype(), DType::I64].map(|dtype| builder.fresh("MaxPool", TensorType::new(dtype, shape.clone())));
    builder.push("MaxPool", &[x], geometry(&axes, &kernel), &both);
    // ONNX counts positions from the start of the whole tensor.
    let positions = both[1].pair("Mod", Shape::product(&x.shape()[2..]));
    vec![maxima.cast(dtype), origins.map_or(positions, |origins| origins.take(positions, 0))]
}
