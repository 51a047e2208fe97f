//! The functions through which a shader loads and stores elements.
//!
//! Where the part of a storage that it uses exceeds the device's limit on a binding, that part is bound as several windows,
//! and the functions choose among them. An element that is narrower than what the device can store shares a word with
//! others, and is written by an atomic operation on its own bits.

use pelton_ir::{DType, Result, ensure};

use super::scalar::Wgsl;
use super::{Binding, Limits};
use crate::dialect::{Dialect, wrapped};
use crate::writer::Writer;

/// Gives the text that declares them, which must come first in the shader.
pub fn declare(writer: &mut Writer<Wgsl>, limits: &Limits) -> Result<(String, Vec<Binding>)> {
    let (alignment, mut text, mut bindings) = (limits.binding_alignment, String::new(), Vec::new());
    let window_bytes = limits.binding_bytes / alignment * alignment;
    // A binding is whole words, and cannot be empty.
    let span = |array: &crate::Array| {
        array.bytes.start / alignment * alignment..array.bytes.end.max(array.dtype.bytes()).next_multiple_of(4)
    };
    let spans: Vec<_> = writer.arrays.iter().map(span).collect();
    let needed: usize = spans.iter().map(|span| span.len().div_ceil(window_bytes)).sum();
    ensure!(
        needed <= limits.bindings,
        Memory,
        "a kernel's tensors take {} bytes, which need {needed} bindings, but this GPU allows {} bindings of \
         {window_bytes} bytes each; split the tensors into smaller ones",
        spans.iter().map(|span| span.len()).sum::<usize>(),
        limits.bindings
    );
    if limits.has_16_bits && writer.arrays.iter().any(|array| array.dtype.bytes() == 2) {
        text += "enable wgpu_int16;\n";
    }
    for (number, span) in spans.into_iter().enumerate() {
        let crate::Array { storage, dtype, is_written, .. } = writer.arrays[number];
        let (form, ty, first) = (Form::of(dtype, is_written, limits), Wgsl::type_name(dtype), bindings.len() + 1);
        for start in span.clone().step_by(window_bytes) {
            bindings.push(Binding { storage, bytes: start..span.end.min(start + window_bytes), is_written });
            let (binding, access) = (bindings.len(), if is_written { "read_write" } else { "read" });
            text += &format!(
                "@group(0) @binding({binding}) var<storage, {access}> window{binding}: array<{}>;\n",
                form.unit
            );
        }
        let (last, start) = (bindings.len(), writer.count(span.start / dtype.bytes()));
        let len = if first < last { writer.count(window_bytes / dtype.bytes()) } else { String::new() };
        let body = |statements: &str| {
            let within = |binding: usize| statements.replace("WINDOW", &format!("window{binding}"));
            let earlier: String =
                (first..last).map(|it| format!("if at < {len} {{\n{}\n}}\nat -= {len};\n", within(it))).collect();
            format!("{{\nvar at = position - {start};\n{earlier}{}\n}}\n", within(last))
        };
        text += &format!("fn load{number}(position: u32) -> {ty} {}", body(&format!("return {};", form.load)));
        if is_written {
            text +=
                &format!("fn store{number}(position: u32, value: {ty}) {}", body(&format!("{}\nreturn;", form.store)));
        }
    }
    Ok((text, bindings))
}

/// How the element `at` of a `WINDOW` is reached.
struct Form {
    unit: &'static str,
    load: String,
    store: String,
}

impl Form {
    fn of(dtype: DType, is_written: bool, limits: &Limits) -> Self {
        let width = 8 * dtype.bytes();
        if width >= 32 {
            return Self {
                unit: Wgsl::type_name(dtype),
                load: "WINDOW[at]".into(),
                store: "WINDOW[at] = value;".into(),
            };
        }
        let decoded = |bits: String| match dtype {
            DType::F16 => format!("s_from_float16({bits})"),
            DType::BF16 => format!("bitcast<f32>({bits} << 16u)"),
            _ if dtype.is_unsigned() || dtype == DType::Bool => bits,
            _ => wrapped(&bits, dtype),
        };
        let bits = match dtype {
            DType::F16 => "s_to_float16(value)",
            DType::BF16 => "(bitcast<u32>(value) >> 16u)",
            _ => "bitcast<u32>(value)",
        };
        if width == 16 && limits.has_16_bits {
            return Self {
                unit: "u16",
                load: decoded("u32(WINDOW[at])".into()),
                store: format!("WINDOW[at] = u16({bits});"),
            };
        }
        let (place, shift) = (format!("WINDOW[at / {}u]", 32 / width), format!("(at % {}u * {width}u)", 32 / width));
        let (word, mask) = (if is_written { format!("atomicLoad(&{place})") } else { place.clone() }, (1 << width) - 1);
        Self {
            unit: if is_written { "atomic<u32>" } else { "u32" },
            load: decoded(format!("(({word} >> {shift}) & {mask}u)")),
            store: format!("atomicXor(&{place}, ((({word} >> {shift}) ^ {bits}) & {mask}u) << {shift});"),
        }
    }
}
