//! Loads an ONNX model, inspects it and saves it. If its inputs are small, runs it compiled and node by node.

#![no_main]

use std::sync::{Arc, mpsc};

use pelton_fuzz::{OPEN_SIZE, PATIENCE, confine, mutate_with, protobuf, read, small_input};
use pelton_ir::{DType, Result, Shape, TensorType};
use pelton_onnx::{
    Dimension, Element, Example, File, Model, Options, Session, Stop, Supplied, Table, Value, ValueType,
};

libfuzzer_sys::fuzz_target!(init: confine(), |bytes: &[u8]| {
    _ = exercise(bytes);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate_with(data, [size, most], |bytes| (!seed.is_multiple_of(4)).then(|| protobuf::mutate(bytes, seed))?)
});

fn exercise(bytes: &[u8]) -> Result<()> {
    let file = Arc::new(File::from_bytes(bytes, None, Supplied::default())?);
    file.metadata();
    if let Ok(saved) = file.saved("", Some(false)) {
        let mut written = Vec::new();
        saved.write_model(&mut |piece| {
            written.extend(piece);
            Ok(())
        })?;
        File::from_bytes(&written, None, Supplied::default()).expect("what was saved loads again");
    }
    let model = Arc::new(Model::new(file, None)?);
    let stop = Stop::default();
    if model.check_runnable().is_ok() {
        with_deadline(&stop, || [true, false].into_iter().for_each(|compiles| _ = run(&model, compiles, &stop)));
    }
    if !stop.is_set() {
        model.survey(&model.inputs().iter().map(|port| example(&port.ty)).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn run(model: &Arc<Model>, compiles: bool, stop: &Stop) -> Result<()> {
    let session = Session::new(
        model.clone(),
        Options { compiles, most_threads: 1, devices: Vec::new(), allows_bfloat16: false },
    )?;
    let feed = model.inputs().iter().map(|port| input(&port.ty).filter(|_| !port.has_default)).collect();
    for output in session.run(feed, stop, false)? {
        output.map_tensors(&mut |tensor| {
            read(&tensor);
            Ok(tensor)
        })?;
    }
    Ok(())
}

fn with_deadline(stop: &Stop, work: impl FnOnce()) {
    let (working, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || stop.set(ended.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout)));
        work();
        drop(working);
    });
}

fn length(dimension: &Dimension) -> i64 {
    if let Dimension::Fixed(len) = dimension { *len } else { OPEN_SIZE }
}

fn example(ty: &ValueType) -> Option<Example> {
    let name = |dimension: &Dimension| if let Dimension::Named(name) = dimension { Some(name.clone()) } else { None };
    Some(ty.dimensions()?.iter().map(|dimension| (length(dimension) as usize, name(dimension))).collect())
}

fn input(ty: &ValueType) -> Option<Value> {
    match ty {
        ValueType::Tensor { element, shape } => {
            let shape: Shape = shape.iter().flatten().map(length).collect();
            let tensor = small_input(&TensorType::new(element.dtype().unwrap_or(DType::U8), shape.clone()))?;
            match *element {
                Element::Plain(_) => Some(tensor.into()),
                Element::Narrow(narrow) => Some(Value::Codes(tensor, narrow)),
                Element::String => {
                    Table::new(shape, vec!["a 1".into(); tensor.ty().known_elements()]).ok().map(Value::Strings)
                }
            }
        }
        ValueType::Sequence(inner) => Some(Value::Sequence(Arc::new(vec![input(inner)?; OPEN_SIZE as usize]))),
        ValueType::Optional(inner) => input(inner),
        ValueType::Undeclared => None,
    }
}
