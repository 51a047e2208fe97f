//! The storages that a kernel touches. Where the part that it uses exceeds the device's limit on a binding, that part
//! is bound as several windows, and the functions that load and store choose among them.

use std::ops::Range;

use pelton_ir::{DType, Result, ensure};

use super::scalar::type_name;
use super::{Binding, Limits};
use crate::kernel::Kernel;
use crate::{StorageId, View, word_bytes};

struct Array {
    storage: StorageId,
    dtype: DType,
    bytes: Range<usize>,
    is_written: bool,
}

pub struct Arrays {
    arrays: Vec<Array>,
    window_bytes: usize,
}

impl Arrays {
    pub fn of(kernel: &Kernel, limits: &Limits) -> Result<Self> {
        let mut arrays = Vec::<Array>::new();
        let uses = [(kernel.reads(), false), (kernel.writes(), true)];
        for (view, is_written) in uses.iter().flat_map(|(views, flag)| views.iter().map(move |view| (view, *flag))) {
            let (extent, word) = (view.layout.extent(), word_bytes(view.dtype));
            let start = extent.start * word / limits.binding_alignment * limits.binding_alignment;
            // A binding cannot be empty, so every buffer has room for a word.
            let end = extent.end.max(1) * word;
            match arrays.iter_mut().find(|array| array.storage == view.storage) {
                Some(array) => {
                    array.bytes = array.bytes.start.min(start)..array.bytes.end.max(end);
                    array.is_written |= is_written;
                }
                None => arrays.push(Array { storage: view.storage, dtype: view.dtype, bytes: start..end, is_written }),
            }
        }
        let window_bytes = limits.binding_bytes / limits.binding_alignment * limits.binding_alignment;
        let needed: usize = arrays.iter().map(|array| array.bytes.len().div_ceil(window_bytes)).sum();
        ensure!(
            needed <= limits.bindings,
            Memory,
            "a kernel's tensors take {} bytes, which need {needed} bindings, but this GPU allows {} bindings of \
             {window_bytes} bytes each; split the tensors into smaller ones",
            arrays.iter().map(|array| array.bytes.len()).sum::<usize>(),
            limits.bindings
        );
        Ok(Self { arrays, window_bytes })
    }

    /// What follows `load` and `store` in the names of the view's functions.
    pub fn number_of(&self, view: &View) -> usize {
        self.arrays.iter().position(|array| array.storage == view.storage).expect("a kernel lists all its views")
    }

    pub fn bindings(&self) -> Vec<Binding> {
        let mut bindings = Vec::new();
        for &Array { storage, ref bytes, is_written, .. } in &self.arrays {
            let window = |start: usize| start..bytes.end.min(start + self.window_bytes);
            let windows = bytes.clone().step_by(self.window_bytes).map(window);
            bindings.extend(windows.map(|bytes| Binding { storage, bytes, is_written }));
        }
        bindings
    }

    /// `parameter` passes a number to the shader, and gives the expression that reads it.
    pub fn declarations(&self, mut parameter: impl FnMut(usize) -> String) -> String {
        let (mut text, mut first) = (String::new(), 1);
        for (number, array) in self.arrays.iter().enumerate() {
            let (ty, word) = (type_name(array.dtype), word_bytes(array.dtype));
            let last = first + array.bytes.len().div_ceil(self.window_bytes) - 1;
            let access = if array.is_written { "read_write" } else { "read" };
            for binding in first..=last {
                text +=
                    &format!("@group(0) @binding({binding}) var<storage, {access}> window{binding}: array<{ty}>;\n");
            }
            let start = parameter(array.bytes.start / word);
            let len = if first < last { parameter(self.window_bytes / word) } else { String::new() };
            let body = |statement: fn(usize) -> String| {
                let attempt = |binding| format!("if at < {len} {{ {} }}\nat -= {len};\n", statement(binding));
                let earlier: String = (first..last).map(attempt).collect();
                format!("{{\nvar at = position - {start};\n{earlier}{}\n}}\n", statement(last))
            };
            text += &format!("fn load{number}(position: u32) -> {ty} ");
            text += &body(|binding| format!("return window{binding}[at];"));
            if array.is_written {
                text += &format!("fn store{number}(position: u32, value: {ty}) ");
                text += &body(|binding| format!("window{binding}[at] = value; return;"));
            }
            first = last + 1;
        }
        text
    }
}
