//! Matrix products by cuBLASLt.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use pelton_cuda_provider::driver::{Address, Gemm, Matrix};
use pelton_cuda_provider::libraries::open_toolkit;
use pelton_ir::{DType, Result, ensure};
use pelton_provider::lock;

use crate::cuda::{Context, Handle, Owned};

/// What NVIDIA recommends for its newest GPUs.
const WORKSPACE_BYTES: usize = 32 << 20;
const ALIGNMENT: u32 = 16;

const ALLOCATION_FAILED: c_int = 3;
const ARCH_MISMATCH: c_int = 8;
const NOT_SUPPORTED: c_int = 15;
const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const DESC_TRANSA: c_int = 3;
const DESC_TRANSB: c_int = 4;
const DESC_EPILOGUE: c_int = 7;
const DESC_BIAS_POINTER: c_int = 8;
const EPILOGUE_BIAS: u32 = 4;
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_STRIDED_BATCH_OFFSET: c_int = 6;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
/// Of `A`, and then those of `B`, `C` and `D`.
const PREF_MIN_ALIGNMENT_A_BYTES: c_int = 5;
/// Partial sums of a split product are kept in the type that they are computed in, and so are not rounded to half precision.
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

/// `cublasLtMatmulHeuristicResult_t`
#[derive(Default)]
#[repr(C)]
struct Choice {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    state: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

type Setter = unsafe extern "C" fn(Handle, c_int, *const c_void, usize) -> c_int;

pelton_cuda_provider::functions! {
    pub struct Api {
        fn cublasLtCreate(*mut Handle) -> c_int;
        fn cublasLtDestroy(Handle) -> c_int;
        fn cublasLtMatmulDescCreate(*mut Handle, c_int, c_int) -> c_int;
        fn cublasLtMatmulDescDestroy(Handle) -> c_int;
        fn cublasLtMatmulDescSetAttribute(Handle, c_int, *const c_void, usize) -> c_int;
        fn cublasLtMatrixLayoutCreate(*mut Handle, c_int, u64, u64, i64) -> c_int;
        fn cublasLtMatrixLayoutDestroy(Handle) -> c_int;
        fn cublasLtMatrixLayoutSetAttribute(Handle, c_int, *const c_void, usize) -> c_int;
        fn cublasLtMatmulPreferenceCreate(*mut Handle) -> c_int;
        fn cublasLtMatmulPreferenceDestroy(Handle) -> c_int;
        fn cublasLtMatmulPreferenceSetAttribute(Handle, c_int, *const c_void, usize) -> c_int;
        fn cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut c_void, *mut c_int) -> c_int;
        fn cublasLtMatmul(
            Handle, Handle, *const c_void, u64, Handle, u64, Handle, *const c_void, u64, Handle, u64, Handle,
            *const [u64; 8], u64, usize, Handle,
        ) -> c_int;
    }
}

impl Api {
    pub fn open(major: u32) -> Result<Self> {
        Self::load(open_toolkit("cuBLASLt", "cublasLt", major)?, "cuBLASLt")
    }
}

pub struct Blas {
    api: Api,
    context: Arc<Context>,
    /// Made for the first product. All products share the workspace, which is safe on one stream.
    library: Mutex<Option<(Owned, Workspace)>>,
}

struct Workspace(Address, Arc<Context>);

impl Drop for Workspace {
    fn drop(&mut self) {
        // SAFETY: the provider has waited for all work before it drops its driver.
        _ = self.1.call(|api| unsafe { (api.cuMemFree_v2)(self.0) });
    }
}

pub struct Product {
    description: Owned,
    /// Of `A`, `B` and `D`.
    layouts: [Owned; 3],
    choice: Choice,
    is_float64: bool,
}

impl Blas {
    pub fn open(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { api: Api::open(context.cuda.major)?, context: Arc::clone(context), library: Mutex::default() })
    }

    fn make(
        &self,
        create: impl FnOnce(&mut Handle) -> c_int,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Owned> {
        let mut handle = Handle::NULL;
        check(self.context.within(|_| create(&mut handle))?).map(|()| Owned {
            handle,
            destroy,
            context: Arc::clone(&self.context),
        })
    }

    pub fn product(&self, gemm: &Gemm) -> Result<Product> {
        let (api, &Gemm { dtype, m, n, k, batch, operands: [ref a, ref b], has_bias, allows_tf32 }) = (&self.api, gemm);
        let compute = match dtype {
            DType::F64 => COMPUTE_64F,
            DType::F32 if allows_tf32 => COMPUTE_32F_FAST_TF32,
            _ => COMPUTE_32F,
        };
        let result = Matrix { is_transposed: false, leading: m, batch_stride: m * n, alignment: ALIGNMENT as usize };
        let mut library = lock(&self.library);
        // SAFETY: each attribute has the type that the header gives it, and each handle outlives its uses.
        unsafe {
            if library.is_none() {
                let (handle, mut address) = (self.make(|it| (api.cublasLtCreate)(it), api.cublasLtDestroy)?, 0);
                self.context.call(|api| (api.cuMemAlloc_v2)(&mut address, WORKSPACE_BYTES))?;
                *library = Some((handle, Workspace(address, Arc::clone(&self.context))));
            }
            let (handle, workspace) =
                library.as_ref().map(|(it, room)| (it.handle, room.0)).expect("it was made above");
            let scale = data_type(dtype.widened());
            let description =
                self.make(|it| (api.cublasLtMatmulDescCreate)(it, compute, scale), api.cublasLtMatmulDescDestroy)?;
            for (attribute, matrix) in [(DESC_TRANSA, a), (DESC_TRANSB, b)] {
                set(api.cublasLtMatmulDescSetAttribute, &description, attribute, i32::from(matrix.is_transposed))?;
            }
            if has_bias {
                set(api.cublasLtMatmulDescSetAttribute, &description, DESC_EPILOGUE, EPILOGUE_BIAS)?;
                // The choice may look at the pointer's alignment, so this stand-in has no more than a real one.
                set(
                    api.cublasLtMatmulDescSetAttribute,
                    &description,
                    DESC_BIAS_POINTER,
                    workspace + u64::from(ALIGNMENT),
                )?;
            }
            let layout = |matrix: &Matrix, rows: usize, columns: usize| {
                let [rows, columns] =
                    if matrix.is_transposed { [columns, rows] } else { [rows, columns] }.map(|it| it as u64);
                let create = |it: &mut _| {
                    (api.cublasLtMatrixLayoutCreate)(it, data_type(dtype), rows, columns, matrix.leading as i64)
                };
                let layout = self.make(create, api.cublasLtMatrixLayoutDestroy)?;
                if batch > 1 {
                    set(api.cublasLtMatrixLayoutSetAttribute, &layout, LAYOUT_BATCH_COUNT, batch as i32)?;
                    set(
                        api.cublasLtMatrixLayoutSetAttribute,
                        &layout,
                        LAYOUT_STRIDED_BATCH_OFFSET,
                        matrix.batch_stride as i64,
                    )?;
                }
                Ok::<_, pelton_ir::Error>(layout)
            };
            let layouts = [layout(a, m, k)?, layout(b, k, n)?, layout(&result, m, n)?];
            let preference =
                self.make(|it| (api.cublasLtMatmulPreferenceCreate)(it), api.cublasLtMatmulPreferenceDestroy)?;
            let prefer = api.cublasLtMatmulPreferenceSetAttribute;
            set(prefer, &preference, PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
            set(prefer, &preference, PREF_REDUCTION_SCHEME_MASK, REDUCTION_SCHEME_COMPUTE_TYPE)?;
            for (attribute, matrix) in (PREF_MIN_ALIGNMENT_A_BYTES..).zip([a, b, &result, &result]) {
                set(prefer, &preference, attribute, matrix.alignment as u32)?;
            }
            let ([a, b, d], mut choice, mut found) = (layouts.each_ref().map(|it| it.handle), Choice::default(), 0);
            let room = (&raw mut choice).cast();
            check(self.context.within(|_| {
                (api.cublasLtMatmulAlgoGetHeuristic)(
                    handle,
                    description.handle,
                    a,
                    b,
                    d,
                    d,
                    preference.handle,
                    1,
                    room,
                    &mut found,
                )
            })?)?;
            ensure!(found > 0, Unsupported, "cuBLASLt has no kernel for {gemm:?}");
            Ok(Product { description, layouts, choice, is_float64: dtype == DType::F64 })
        }
    }

    /// # Safety
    /// The addresses are as the product's description has them.
    pub unsafe fn multiply(&self, product: &Product, [a, b, bias, d]: [Address; 4], stream: Handle) -> Result<()> {
        // The lock also keeps another thread from setting its own bias.
        let library = lock(&self.library);
        let (handle, workspace) = library.as_ref().expect("it was made with the product");
        let (Product { description, choice, .. }, [of_a, of_b, of_d]) =
            (product, product.layouts.each_ref().map(|it| it.handle));
        let scales: [*const c_void; 2] = match product.is_float64 {
            true => [&1f64, &0f64].map(|it| std::ptr::from_ref(it).cast()),
            false => [&1f32, &0f32].map(|it| std::ptr::from_ref(it).cast()),
        };
        // SAFETY: as the caller promises. With a `beta` of zero, `C` is not read.
        unsafe {
            if bias != 0 {
                set(self.api.cublasLtMatmulDescSetAttribute, description, DESC_BIAS_POINTER, bias)?;
            }
            check(self.context.within(|_| {
                let (handle, description, [alpha, beta], algorithm) =
                    (handle.handle, description.handle, scales, &choice.algorithm);
                (self.api.cublasLtMatmul)(
                    handle,
                    description,
                    alpha,
                    a,
                    of_a,
                    b,
                    of_b,
                    beta,
                    d,
                    of_d,
                    d,
                    of_d,
                    algorithm,
                    workspace.0,
                    WORKSPACE_BYTES,
                    stream,
                )
            })?)
        }
    }
}

/// # Safety
/// The setter is that of the object's kind, and the value has the attribute's type.
unsafe fn set<T>(setter: Setter, object: &Owned, attribute: c_int, value: T) -> Result<()> {
    // SAFETY: as the caller promises.
    check(unsafe { setter(object.handle, attribute, (&raw const value).cast(), size_of::<T>()) })
}

/// `cudaDataType_t`
fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F64 => 1,
        DType::F16 => 2,
        DType::BF16 => 14,
        _ => 0,
    }
}

fn check(status: c_int) -> Result<()> {
    ensure!(status != ALLOCATION_FAILED, Memory, "the GPU has no memory left for cuBLASLt");
    ensure!(!matches!(status, ARCH_MISMATCH | NOT_SUPPORTED), Unsupported, "cuBLASLt lacks this product");
    ensure!(status == 0, Runtime, "cuBLASLt failed with status {status}");
    Ok(())
}
