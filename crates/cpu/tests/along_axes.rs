//! Reductions, sorting, indexing, pooling and random numbers against plain loops, with operands in any layout.

use std::cmp::Ordering;
use std::sync::Arc;

use pelton_device::{Device, Input, Value};
use pelton_ir::{
    Axes, Combine, DType, Distribution, ErrorKind, Extreme, Op, Pooling, Reduction, Result, Shape, Sliding, Span,
    TensorType, Window,
};
use pelton_runtime::pool;

const REDUCTIONS: [Reduction; 4] = [Reduction::Sum, Reduction::Prod, Reduction::Max, Reduction::Min];

fn cpu() -> Arc<dyn Device> {
    pelton_cpu::host().unwrap().device()
}

fn shape(dims: &[usize]) -> Shape {
    dims.iter().copied().collect()
}

fn dims(x: &Value) -> Vec<usize> {
    x.ty.shape.iter().map(|size| size.known().unwrap()).collect()
}

fn try_run(op: &Op, operands: &[&Value]) -> Result<Vec<Value>> {
    let types = op.infer(&operands.iter().map(|operand| &operand.ty).collect::<Vec<_>>())?;
    let mut buffers: Vec<_> = operands.iter().map(|operand| operand.buffer.clone()).collect();
    let results = cpu().execute(op, &Input::offered(&mut buffers), &types.iter().collect::<Vec<_>>())?;
    Ok(types.into_iter().zip(results).map(|(ty, buffer)| Value { ty, buffer }).collect())
}

fn run(op: &Op, operands: &[&Value]) -> Value {
    try_run(op, operands).unwrap().remove(0)
}

fn tensor(dtype: DType, dims: &[usize], values: &[f64]) -> Value {
    let ty = TensorType::new(DType::F64, shape(dims));
    run(&Op::Cast(dtype), &[&Value { buffer: cpu().upload(&ty, bytemuck::cast_slice(values)).unwrap(), ty }])
}

fn numbers(x: &Value) -> Vec<f64> {
    let mut values = vec![0.0; x.ty.known_elements()];
    cpu().download(&*run(&Op::Cast(DType::F64), &[x]).buffer, bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}

#[track_caller]
fn check(op: &Op, operands: &[&Value], expected: &[f64]) {
    let result = run(op, operands);
    let expected = numbers(&tensor(result.ty.dtype, &dims(&result), expected));
    let types: Vec<_> = operands.iter().map(|operand| &operand.ty).collect();
    assert!(numbers(&result).into_iter().zip(expected).all(|(a, b)| compare(a, b).is_eq()), "{op:?} of {types:?}");
}

fn compare(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

fn positions(dims: &[usize]) -> impl Iterator<Item = [usize; 5]> {
    (0..dims.iter().product()).map(|mut flat: usize| {
        let mut position = [0; 5];
        dims.iter().enumerate().rev().for_each(|(axis, len)| (flat, position[axis]) = (flat / len, flat % len));
        position
    })
}

/// The row-major offset of a position, to which `dims` broadcast.
fn flat(dims: &[usize], position: [usize; 5]) -> usize {
    dims.iter().zip(position).fold(0, |flat, (&len, at)| flat * len + if len == 1 { 0 } else { at })
}

fn with(dims: &[usize], axis: usize, len: usize) -> Vec<usize> {
    [&dims[..axis], &[len], &dims[axis + 1..]].concat()
}

fn fold(reduction: Reduction, total: f64, element: f64) -> f64 {
    match reduction {
        Reduction::Sum => total + element,
        Reduction::Prod => total * element,
        _ if total.is_nan() || element.is_nan() => f64::NAN,
        Reduction::Max => total.max(element),
        Reduction::Min => total.min(element),
    }
}

struct Cases(u64);

impl Cases {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % end
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn dtype(&mut self) -> DType {
        self.pick(&[DType::F32, DType::F32, DType::F32, DType::F64, DType::I32, DType::I64, DType::Bool])
    }

    fn dims(&mut self) -> Vec<usize> {
        let mut dims: Vec<_> = (0..=self.below(4)).map(|_| self.pick(&[1, 2, 3, 3, 10, 45, 67, 300, 1100])).collect();
        if self.below(15) == 0 {
            let axis = self.below(dims.len());
            dims[axis] = 0;
        }
        if dims.iter().map(|&len| len.max(1)).product::<usize>() > 150_000 { self.dims() } else { dims }
    }

    /// Whole numbers in `range`, and a rare NaN. The axes are in any order in memory, and some have gaps or repeat.
    fn operand(&mut self, dtype: DType, dims: &[usize], range: std::ops::Range<i32>) -> Value {
        let mut order: Vec<_> = (0..dims.len()).collect();
        (0..dims.len()).for_each(|axis| order.swap(axis, self.below(axis + 1)));
        let steps: Vec<_> = dims.iter().map(|_| self.pick(&[1, 1, 1, 1, 1, 1, 2, 0])).collect();
        let stored: Vec<_> = order.iter().map(|&axis| (dims[axis] * steps[axis]).max(1)).collect();
        let mut values: Vec<_> =
            positions(&stored).map(|_| f64::from(range.start) + self.below(range.len().max(1)) as f64).collect();
        for _ in 0..if dtype.is_float() { self.below(3) } else { 0 } {
            let at = self.below(values.len());
            values[at] = f64::NAN;
        }
        let inverse = (0..dims.len()).filter_map(|axis| order.iter().position(|&at| at == axis)).collect();
        let x = run(&Op::Permute(inverse), &[&tensor(dtype, &stored, &values)]);
        let mut window = Window::whole(&x.ty.shape);
        for axis in (0..dims.len()).filter(|&axis| steps[axis] > 0) {
            window[axis] = Span { step: steps[axis] as i64, ..Span::new(0usize, dims[axis]) };
        }
        run(&Op::Broadcast(shape(dims)), &[&run(&Op::Slice(window), &[&x])])
    }

    /// An operand whose running reductions are exact in every dtype.
    fn foldable(&mut self, reduction: Reduction, dims: &[usize]) -> Value {
        let dtype = self.dtype();
        match (reduction, dtype) {
            (_, DType::Bool) => self.operand(dtype, dims, 0..2),
            (Reduction::Prod, _) => self.operand(dtype, dims, -1..2),
            _ => self.operand(dtype, dims, -900..900),
        }
    }
}

#[test]
fn reductions() {
    let mut cases = Cases(1);
    for _ in 0..400 {
        let (dims, reduction) = (cases.dims(), cases.pick(&REDUCTIONS));
        let has_identity = matches!(reduction, Reduction::Sum | Reduction::Prod);
        let axes: Axes =
            (0..dims.len()).filter(|&axis| cases.below(2) == 0 && (has_identity || dims[axis] > 0)).collect();
        let x = cases.foldable(reduction, &dims);
        let kept = axes.iter().fold(dims.clone(), |kept, axis| with(&kept, axis, 1));
        let mut expected = vec![[0.0, 1.0, f64::MIN, f64::MAX][reduction as usize]; kept.iter().product()];
        for (at, element) in positions(&dims).map(|position| flat(&kept, position)).zip(numbers(&x)) {
            expected[at] = fold(reduction, expected[at], element);
        }
        check(&Op::Reduce { reduction, axes, keep_dims: cases.below(2) == 0 }, &[&x], &expected);
    }
}

#[test]
fn long_sums_are_accurate() {
    // These float32 values span so few bits that float64 adds them exactly.
    let values: Vec<_> = (0..3_000_000).map(|at| f64::from(0.1 + (at % 7) as f32 * 1e-3)).collect();
    for columns in [1, 3, 100] {
        let x = tensor(DType::F32, &[values.len() / columns, columns], &values);
        let sums =
            numbers(&run(&Op::Reduce { reduction: Reduction::Sum, axes: Axes::one(0), keep_dims: false }, &[&x]));
        assert!((sums[0] / values.iter().step_by(columns).sum::<f64>() - 1.0).abs() < 1e-7);
    }
}

#[test]
fn rounding_is_the_same_on_any_thread_count() {
    let (state, mut cases) = (tensor(DType::U64, &[2], &[1.0, 2.0]), Cases(6));
    let indices = [1, 130].map(|columns| cases.operand(DType::I64, &[2000, columns], 0..9));
    let target = tensor(DType::F64, &[9, 130], &[0.0; 9 * 130]);
    let [one, two, five] = [1, 2, 5].map(|threads| {
        pool::set_threads(threads);
        let ty = TensorType::new(DType::F64, shape(&[2000, 130]));
        let x = run(&Op::Random { distribution: Distribution::Normal, ty }, &[&state]);
        let sum = |axes| numbers(&run(&Op::Reduce { reduction: Reduction::Sum, axes, keep_dims: false }, &[&x]));
        let scatter = |indices| numbers(&run(&Op::Scatter { axis: 0, combine: Combine::Add }, &[&target, indices, &x]));
        ([Axes::one(0), Axes::one(1), Axes::all(2)].map(sum), indices.each_ref().map(scatter))
    });
    assert!(one == two && one == five);
}

#[test]
fn scans_extremes_and_sorts() {
    let mut cases = Cases(2);
    for _ in 0..150 {
        let (dims, reduction, descending) = (cases.dims(), cases.pick(&REDUCTIONS), cases.below(2) == 0);
        let (x, axis) = (cases.foldable(reduction, &dims), cases.below(dims.len()));
        let (values, stride) = (numbers(&x), dims[axis + 1..].iter().product::<usize>());
        let (mut scanned, mut sorted, mut extremes) = (values.clone(), values.clone(), Vec::new());
        for start in positions(&with(&dims, axis, dims[axis].min(1))).map(|position| flat(&dims, position)) {
            let element = |step: usize| values[start + step * stride];
            for at in (1..dims[axis]).map(|step| start + step * stride) {
                scanned[at] = fold(reduction, scanned[at - stride], values[at]);
            }
            let mut order: Vec<_> = (0..dims[axis]).collect();
            order.sort_by(
                |&a, &b| if descending { compare(element(b), element(a)) } else { compare(element(a), element(b)) },
            );
            order.iter().enumerate().for_each(|(step, &from)| sorted[start + step * stride] = from as f64);
            extremes.push((0..dims[axis]).find(|&step| element(step).is_nan()).unwrap_or(order[0]) as f64);
        }
        check(&Op::Scan { reduction, axis }, &[&x], &scanned);
        check(&Op::ArgSort { axis, descending }, &[&x], &sorted);
        if dims[axis] > 0 {
            let extreme = if descending { Extreme::Max } else { Extreme::Min };
            check(&Op::ArgReduce { extreme, axis }, &[&x], &extremes);
        }
    }
}

#[test]
fn searches() {
    let sorted = tensor(DType::F32, &[6], &[f64::NEG_INFINITY, -1.0, 0.0, -0.0, 2.0, f64::NAN]);
    let values = tensor(DType::F32, &[4], &[-0.0, f64::NAN, f64::INFINITY, -2.0]);
    check(&Op::SearchSorted { after_equals: false }, &[&sorted, &values], &[2.0, 5.0, 5.0, 1.0]);
    check(&Op::SearchSorted { after_equals: true }, &[&sorted, &values], &[4.0, 6.0, 5.0, 1.0]);
    let mask = Cases(3).operand(DType::Bool, &[30, 7, 9], 0..2);
    let expected: Vec<_> =
        (0..).zip(numbers(&mask)).filter(|&(_, set)| set > 0.0).map(|(at, _)| f64::from(at)).collect();
    check(&Op::Nonzero { count: expected.len().into() }, &[&mask], &expected);
    assert!(try_run(&Op::Nonzero { count: (expected.len() + 1).into() }, &[&mask]).is_err());
}

#[test]
fn gathers_and_scatters() {
    let mut cases = Cases(4);
    for _ in 0..250 {
        let (moved, dtype, len) = (cases.dims(), cases.dtype(), cases.pick(&[1, 4, 9]));
        let (axis, whole_rows, combine) =
            (cases.below(moved.len()), cases.below(2) == 0, cases.pick(&[Combine::Add, Combine::Replace]));
        let dims = with(&moved, axis, len);
        let index_dims: Vec<_> =
            (0..moved.len()).map(|at| if at != axis && whole_rows { 1 } else { moved[at] }).collect();
        let (x, updates) = (cases.operand(dtype, &dims, 0..50), cases.operand(dtype, &moved, 0..50));
        let indices = cases.operand(DType::I64, &index_dims, -(len as i32)..len as i32);
        let (values, places) = (numbers(&x), numbers(&indices));
        let (mut gathered, mut scattered) = (Vec::new(), values.clone());
        for (mut position, update) in positions(&moved).zip(numbers(&updates)) {
            position[axis] = places[flat(&index_dims, position)].rem_euclid(len as f64) as usize;
            let at = flat(&dims, position);
            gathered.push(values[at]);
            scattered[at] = if combine == Combine::Add { scattered[at] + update } else { update };
        }
        check(&Op::Gather { axis }, &[&x, &indices], &gathered);
        check(&Op::Scatter { axis, combine }, &[&x, &indices, &updates], &scattered);
    }
}

#[test]
fn a_bad_index_fails_before_anything_is_written() {
    let (x, updates) = (tensor(DType::F32, &[10], &[0.0; 10]), tensor(DType::F32, &[2], &[1.0; 2]));
    let (indices, ty) = (tensor(DType::I64, &[2], &[-1.0, 20.0]), x.ty);
    let mut donated = [x.buffer, indices.buffer.clone(), updates.buffer];
    let error = cpu()
        .execute(&Op::Scatter { axis: 0, combine: Combine::Add }, &Input::offered(&mut donated), &[&ty])
        .err()
        .unwrap();
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::Index, "index 20 is out of range for size 10"));
    assert_eq!(numbers(&Value { ty, buffer: donated[0].clone() }), [0.0; 10]);
    check(&Op::CheckIndex { len: 21usize.into(), from_end_if_negative: true }, &[&indices], &[20.0, 20.0]);
    assert!(try_run(&Op::CheckIndex { len: 21usize.into(), from_end_if_negative: false }, &[&indices]).is_err());
}

#[test]
fn max_pooling() {
    let mut cases = Cases(5);
    for _ in 0..120 {
        let kernel: Vec<_> = (0..=cases.below(3)).map(|_| 1 + cases.below(3)).collect();
        let space: Vec<_> = kernel.iter().map(|_| 5 + cases.below(3)).collect();
        let sliding =
            |[a, b, c, d]: [usize; 4]| Sliding { stride: 1 + a, dilation: 1 + b % 2, pad_before: c, pad_after: d };
        let axes: Vec<_> = kernel.iter().map(|_| sliding([3; 4].map(|end| cases.below(end)))).collect();
        let input = [&[cases.pick(&[0, 1, 2, 2]), cases.pick(&[1, 3, 6, 16, 21])], &space[..]].concat();
        let (x, dtype) = (cases.operand(DType::F32, &input, -9..9), cases.pick(&[DType::F32, DType::F32, DType::F64]));
        let op = Op::MaxPool(Pooling { axes: axes[..].into(), kernel: kernel[..].into() });
        let (results, values) = (try_run(&op, &[&run(&Op::Cast(dtype), &[&x])]).unwrap(), numbers(&x));
        let found = numbers(&results[0]).into_iter().zip(numbers(&results[1]));
        for (window, (maximum, place)) in positions(&dims(&results[0])).zip(found) {
            let mut best = (f64::NEG_INFINITY, 0);
            for tap in positions(&kernel) {
                let mut at = window;
                for (axis, sliding) in axes.iter().enumerate() {
                    let padded = window[axis + 2] * sliding.stride + tap[axis] * sliding.dilation;
                    at[axis + 2] = padded.wrapping_sub(sliding.pad_before);
                }
                if input.iter().zip(at).all(|(&len, at)| at < len) {
                    let (value, place) = (values[flat(&input, at)], flat(&input, at) % space.iter().product::<usize>());
                    best = if value > best.0 || value.is_nan() { (value, place) } else { best };
                }
            }
            assert!(compare(maximum, best.0).is_eq() && place == best.1 as f64, "{op:?} of {input:?}");
        }
    }
}

#[test]
fn random_numbers_have_their_moments_and_depend_on_position_alone() {
    let (state, len) = (tensor(DType::U64, &[2], &[5.0, 8.0]), 100_001);
    let wide = 3.0 * 2f64.powi(61);
    let mut cases = vec![
        (Distribution::Integer { low: -2, high: 3 }, DType::I64, 0.0, 2f64.sqrt()),
        (Distribution::Integer { low: -3 << 61, high: 3 << 61 }, DType::I64, 0.0, wide / 3f64.sqrt()),
    ];
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        cases.push((Distribution::Uniform, dtype, 0.5, 12f64.sqrt().recip()));
        cases.push((Distribution::Normal, dtype, 0.0, 1.0));
        cases.push((Distribution::Bernoulli { probability: 0.2, value: 5.0 }, dtype, 1.0, 2.0));
        cases.push((Distribution::Bernoulli { probability: 1.0, value: 5.0 }, dtype, 5.0, 0.0));
    }
    for (distribution, dtype, mean, deviation) in cases {
        let draw =
            |len| numbers(&run(&Op::Random { distribution, ty: TensorType::new(dtype, shape(&[len])) }, &[&state]));
        let values = draw(len);
        let moment = |power| values.iter().map(|value| (value - mean).powi(power)).sum::<f64>() / len as f64;
        assert!(moment(1).abs().max((moment(2).sqrt() - deviation).abs()) <= 0.015 * deviation, "{distribution:?}");
        assert!(distribution != Distribution::Uniform || values.iter().all(|value| (0.0..1.0).contains(value)));
        assert_eq!(draw(9_003), values[..9_003]);
    }
}
