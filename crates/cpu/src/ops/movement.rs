//! Changes of layout, slices, their updates, and concatenation.

use pelton_ir::{Combine, DType, Result, Size, Span, TensorType, Window};
use pelton_kernels::number::Number;

use super::type_of;
use crate::layout::{Layout, dims_of};
use crate::map;
use crate::view::{Operand, Output, View};

/// Copies the elements only if they are not in that layout yet.
pub(super) fn relayout(x: &View, layout: pelton_ir::Layout) -> Result<View> {
    let last = x.rank() - 1;
    match layout {
        pelton_ir::Layout::ChannelsLast => x.dense_in(Layout::channels_last(x.rank())),
        pelton_ir::Layout::Rows => x.reshape(&[x.dims[..last].iter().product(), x.dims[last]])?.reshape(&x.dims),
    }
}

/// A view, unless it runs backwards: views have no negative strides, so that kernels need not handle them.
pub(super) fn slice(x: &View, window: &Window) -> Result<View> {
    let mut layout = Layout::clone(x);
    let mut reversed = None;
    for (axis, Span { start, step, len }) in window.iter().enumerate() {
        let (len, distance) = (len.known()?, step.unsigned_abs() as usize);
        layout.dims[axis] = len;
        if len > 0 {
            let lowest = if *step < 0 { start.known()? - (len - 1) * distance } else { start.known()? };
            layout.offset += lowest * layout.strides[axis];
        }
        if len > 1 {
            layout.strides[axis] *= distance;
            if *step < 0 {
                let backwards = Span { step: -1, ..Span::new(len - 1, len) };
                reversed.get_or_insert_with(|| Window::whole(&window.shape()))[axis] = backwards;
            }
        }
    }
    let forwards = x.viewed(layout);
    let Some(reversed) = reversed else { return Ok(forwards) };
    let mut output = Output::dense(x.dtype, forwards.dims.clone(), forwards.memory_order().into_iter())?;
    map::copy(&forwards, &output.place().within(&reversed));
    Ok(output.finish())
}

pub(super) fn slice_update(x: Operand<'_>, update: &View, window: &Window, combine: Combine) -> Result<View> {
    let replaces_all = combine == Combine::Replace && window.covers(&type_of(&x, x.dtype).shape);
    if replaces_all && update.dims == x.dims && update.is_dense() && !pelton_device::Buffer::is_shared(update) {
        return Ok(update.clone());
    }
    let mut output = x.into_output()?;
    let place = output.place().within(window);
    match combine {
        Combine::Replace => map::copy(update, &place),
        Combine::Add if x.dtype == DType::Bool => place.combine(update, u8::larger),
        Combine::Add => with_number!(x.dtype, T => place.combine(update, T::plus)),
    }
    drop(place);
    Ok(output.finish())
}

pub(super) fn concat(parts: &[Operand<'_>], axis: usize, result: &TensorType) -> Result<View> {
    let largest = parts.iter().max_by_key(|part| part.len()).expect("the shape rule demands a part");
    let mut output = Output::dense(result.dtype, dims_of(&result.shape), largest.memory_order().into_iter())?;
    let mut start = Size::ZERO;
    for part in parts {
        let span = Span::new(&start, part.dims[axis]);
        start = start + &span.len;
        map::copy(part, &output.place().within(&Window::along(&result.shape, axis, span)));
    }
    Ok(output.finish())
}
