//! Matrix products through cuBLAS, and through cuBLASLt where that can apply the epilogue too.
//!
//! cuBLAS is column-major, so it is asked for `cᵀ = bᵀ × aᵀ`, which has the same bytes. Sums are in
//! the result's own type, and never in TF32.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use cudarc::cublas::sys as blas;
use cudarc::cublaslt::sys as lt;

use super::driver::{Allocation, Gpu, Pointer, Ring};
use super::libraries::{Libraries, Library, call};
use super::script::{Fusion, Matrix, Place, Product, Region};
use crate::runtime::tensor::DType;

/// What NVIDIA advises for its largest cards. cuBLAS would otherwise allocate while a graph is captured.
const WORKSPACE_BYTES: usize = 32 << 20;
/// cuBLASLt fails on taller products, and on a bias that is less aligned.
const MAX_FUSED_ROWS: i32 = 1 << 20;
const BIAS_ALIGNMENT_BYTES: u64 = 16;

/// The two libraries have each their own copy of these types.
macro_rules! data_type {
    ($library:ident, $dtype:expr) => {
        match $dtype {
            DType::F64 => $library::cudaDataType_t::CUDA_R_64F,
            DType::F16 => $library::cudaDataType_t::CUDA_R_16F,
            DType::BF16 => $library::cudaDataType_t::CUDA_R_16BF,
            _ => $library::cudaDataType_t::CUDA_R_32F,
        }
    };
}

fn check(status: blas::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| anyhow!("cuBLAS reports {status:?}"))
}

fn check_lt(status: lt::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| anyhow!("cuBLASLt reports {status:?}"))
}

/// One of the libraries' objects.
struct Handle<T>(*mut T, unsafe extern "C" fn(*mut T) -> i32);

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: it is live, and this is its one owner.
        unsafe { self.1(self.0) };
    }
}

impl<T> Handle<T> {
    /// # Safety
    /// `free` must name the function that destroys what `make` writes.
    unsafe fn new(
        library: Library,
        free: &str,
        make: impl FnOnce(*mut *mut T) -> Result<()>,
    ) -> Result<Self> {
        let mut raw = null_mut();
        make(&raw mut raw)?;
        // SAFETY: each of those takes the object, and returns a status.
        Ok(Self(raw, unsafe { library.function(free) }))
    }
}

pub struct Blas {
    cublas: Library,
    cublas_lt: Library,
    plain: Handle<blas::cublasContext>,
    light: Handle<lt::cublasLtContext>,
    workspace: Allocation,
    /// NVIDIA does not say what its ReLU makes of NaN, so that is tried.
    relu_keeps_nan: bool,
    gpu: Rc<Gpu>,
}

/// A product with its addresses.
pub struct Ready {
    matrices: [(Matrix, Pointer); 3],
    sizes: [i32; 4],
    dtypes: [DType; 2],
    /// What is added to it.
    addend: Option<Pointer>,
    fused: Option<Fused>,
}

struct Fused {
    operation: Handle<lt::cublasLtMatmulDescOpaque_t>,
    /// Of `bᵀ`, `aᵀ` and `cᵀ`, as they are stored.
    layouts: [Handle<lt::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: lt::cublasLtMatmulAlgo_t,
}

impl Ready {
    pub fn has_epilogue(&self) -> bool {
        self.fused.is_some()
    }
}

/// The major and the minor one.
pub fn version(cublas: Library) -> Result<[i32; 2]> {
    use blas::libraryPropertyType_t::{MAJOR_VERSION, MINOR_VERSION};
    let mut version = [0; 2];
    for (to, part) in version.iter_mut().zip([MAJOR_VERSION, MINOR_VERSION]) {
        // SAFETY: it writes one number.
        check(unsafe { call!(cublas, blas::cublasGetProperty(part, std::ptr::from_mut(to))) })?;
    }
    Ok(version)
}

impl Blas {
    pub fn new(
        &Libraries { cublas, cublas_lt, .. }: &Libraries,
        gpu: &Rc<Gpu>,
        ring: &mut Ring,
    ) -> Result<Self> {
        let workspace = gpu.allocate(WORKSPACE_BYTES)?;
        // SAFETY: each handle is written once, and the stream and the workspace outlive them.
        // Setting the stream would undo the workspace, so it comes first.
        let (plain, light) = unsafe {
            let plain = Handle::new(cublas, "cublasDestroy_v2", |it| {
                check(call!(cublas, blas::cublasCreate_v2(it)))
            })?;
            check(call!(cublas, blas::cublasSetStream_v2(plain.0, gpu.stream.cast())))?;
            check(call!(
                cublas,
                blas::cublasSetWorkspace_v2(plain.0, address(workspace.raw), WORKSPACE_BYTES)
            ))?;
            (
                plain,
                Handle::new(cublas_lt, "cublasLtDestroy", |it| {
                    check_lt(call!(cublas_lt, lt::cublasLtCreate(it)))
                })?,
            )
        };
        let mut it = Self {
            cublas,
            cublas_lt,
            plain,
            light,
            workspace,
            relu_keeps_nan: true,
            gpu: gpu.clone(),
        };
        it.relu_keeps_nan = it.try_relu_of_nan(ring)?;
        Ok(it)
    }

    fn try_relu_of_nan(&self, ring: &mut Ring) -> Result<bool> {
        const SIDE: usize = 64;
        let (memory, mut result) = (self.gpu.allocate(8 * SIDE * SIDE)?, [0; 4]);
        ring.write(memory.raw, bytemuck::cast_slice(&[f32::NAN; SIDE * SIDE]))?;
        let [x, y] = [0, 4 * SIDE * SIDE]
            .map(|offset_bytes| Place { region: Region::Scratch, offset_bytes });
        let side = SIDE as i32;
        let product = Product {
            matrices: [x, x, y].map(|place| Matrix {
                place,
                is_transposed: false,
                pitch: side,
                batch_stride: 0,
            }),
            sizes: [1, side, side, side],
            dtypes: [DType::F32; 2],
            accumulates: false,
            finish: None,
            fusion: Some(Fusion { bias: x, residual: None, has_relu: true }),
        };
        let locate = |place: Place| memory.raw + place.offset_bytes as u64;
        let ready = self.prepare(&product, locate)?;
        self.run(&ready)?;
        self.gpu.read(locate(y), &mut result)?;
        Ok(ready.has_epilogue() && f32::from_le_bytes(result).is_nan())
    }

    pub fn prepare(&self, product: &Product, locate: impl Fn(Place) -> Pointer) -> Result<Ready> {
        let Product { sizes, dtypes, .. } = *product;
        let matrices = product.matrices.map(|it| (it, locate(it.place)));
        let mut ready = Ready {
            matrices,
            sizes,
            dtypes,
            addend: product.accumulates.then_some(matrices[2].1),
            fused: None,
        };
        let is_possible = |it: &Fusion| {
            (self.relu_keeps_nan || !it.has_relu)
                && locate(it.bias).is_multiple_of(BIAS_ALIGNMENT_BYTES)
                && sizes[1] <= MAX_FUSED_ROWS
        };
        if let Some(Fusion { bias, residual, has_relu }) = product.fusion.filter(is_possible) {
            let residual = residual.map(&locate);
            ready.fused = self.fuse(&ready, locate(bias), residual, has_relu)?;
            ready.addend = residual.filter(|_| ready.has_epilogue());
        }
        Ok(ready)
    }

    /// `None` if cuBLASLt has no kernel for it.
    fn fuse(
        &self,
        ready: &Ready,
        bias: Pointer,
        residual: Option<Pointer>,
        has_relu: bool,
    ) -> Result<Option<Fused>> {
        use lt::cublasLtEpilogue_t::*;
        use lt::cublasLtMatmulDescAttributes_t::*;
        use lt::cublasLtMatmulPreferenceAttributes_t::*;
        let ([a, b, c], [_, m, k, n], [factors, result]) =
            (ready.matrices, ready.sizes, ready.dtypes);
        let epilogue = if has_relu { CUBLASLT_EPILOGUE_RELU_BIAS } else { CUBLASLT_EPILOGUE_BIAS };
        let library = self.cublas_lt;
        let alignment = |at: Pointer| 1_u32 << at.trailing_zeros().min(8);
        // SAFETY: each handle is written once, and each attribute has the size that NVIDIA gives for it.
        unsafe {
            let compute = lt::cublasComputeType_t::CUBLAS_COMPUTE_32F;
            let operation = Handle::new(library, "cublasLtMatmulDescDestroy", |it| {
                check_lt(call!(
                    library,
                    lt::cublasLtMatmulDescCreate(it, compute, data_type!(lt, result))
                ))
            })?;
            for (attribute, value) in [
                (CUBLASLT_MATMUL_DESC_TRANSA, &(transposition(b.0) as i32).to_ne_bytes()[..]),
                (CUBLASLT_MATMUL_DESC_TRANSB, &(transposition(a.0) as i32).to_ne_bytes()),
                (CUBLASLT_MATMUL_DESC_EPILOGUE, &(epilogue as u32).to_ne_bytes()),
                (CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias.to_ne_bytes()),
            ] {
                check_lt(call!(
                    library,
                    lt::cublasLtMatmulDescSetAttribute(
                        operation.0,
                        attribute,
                        value.as_ptr().cast(),
                        value.len(),
                    )
                ))?;
            }
            let layout = |matrix: Matrix, dtype: DType, rows: i32, columns: i32| {
                let (rows, columns) =
                    if matrix.is_transposed { (columns, rows) } else { (rows, columns) };
                let (dtype, pitch) = (data_type!(lt, dtype), i64::from(matrix.pitch));
                Handle::new(library, "cublasLtMatrixLayoutDestroy", |it| {
                    check_lt(call!(
                        library,
                        lt::cublasLtMatrixLayoutCreate(
                            it,
                            dtype,
                            rows as u64,
                            columns as u64,
                            pitch
                        )
                    ))
                })
            };
            let layouts = [
                layout(b.0, factors, n, k)?,
                layout(a.0, factors, k, m)?,
                layout(c.0, result, n, m)?,
            ];
            let wishes = Handle::new(library, "cublasLtMatmulPreferenceDestroy", |it| {
                check_lt(call!(library, lt::cublasLtMatmulPreferenceCreate(it)))
            })?;
            for (attribute, value) in [
                (
                    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                    &(WORKSPACE_BYTES as u64).to_ne_bytes()[..],
                ),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &alignment(b.1).to_ne_bytes()),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &alignment(a.1).to_ne_bytes()),
                (
                    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                    &alignment(residual.unwrap_or(c.1)).to_ne_bytes(),
                ),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &alignment(c.1).to_ne_bytes()),
            ] {
                check_lt(call!(
                    library,
                    lt::cublasLtMatmulPreferenceSetAttribute(
                        wishes.0,
                        attribute,
                        value.as_ptr().cast(),
                        value.len(),
                    )
                ))?;
            }
            let (mut best, mut count): (lt::cublasLtMatmulHeuristicResult_t, _) =
                (std::mem::zeroed(), 0);
            let [first, second, third] = layouts.each_ref().map(|it| it.0);
            let status = call!(
                library,
                lt::cublasLtMatmulAlgoGetHeuristic(
                    self.light.0,
                    operation.0,
                    first,
                    second,
                    third,
                    third,
                    wishes.0,
                    1,
                    &raw mut best,
                    &raw mut count,
                )
            );
            Ok((status.result().is_ok() && count > 0).then_some(Fused {
                operation,
                layouts,
                algorithm: best.algo,
            }))
        }
    }

    pub fn run(
        &self,
        Ready { matrices: [a, b, c], sizes, dtypes, addend, fused }: &Ready,
    ) -> Result<()> {
        let ([batch, m, k, n], [factors, result]) = (*sizes, *dtypes);
        let (singles, doubles) =
            ([1.0, f32::from(addend.is_some())], [1.0, f64::from(addend.is_some())]);
        let ([alpha, beta], compute): ([*const c_void; 2], _) = match result {
            DType::F64 => (
                doubles.each_ref().map(|it| std::ptr::from_ref(it).cast()),
                blas::cublasComputeType_t::CUBLAS_COMPUTE_64F,
            ),
            _ => (
                singles.each_ref().map(|it| std::ptr::from_ref(it).cast()),
                blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            ),
        };
        if let Some(Fused { operation, layouts: [first, second, third], algorithm }) = fused {
            // SAFETY: the handles are live, the two numbers are read before it returns, and the rest is on the device.
            return check_lt(unsafe {
                call!(
                    self.cublas_lt,
                    lt::cublasLtMatmul(
                        self.light.0,
                        operation.0,
                        alpha,
                        address(b.1),
                        first.0,
                        address(a.1),
                        second.0,
                        beta,
                        address(addend.unwrap_or(c.1)),
                        third.0,
                        address(c.1),
                        third.0,
                        algorithm,
                        address(self.workspace.raw),
                        WORKSPACE_BYTES,
                        self.gpu.stream.cast(),
                    )
                )
            });
        }
        let [factors, result] = [factors, result].map(|it| data_type!(blas, it));
        // SAFETY: likewise.
        check(unsafe {
            call!(
                self.cublas,
                blas::cublasGemmStridedBatchedEx(
                    self.plain.0,
                    transposition(b.0),
                    transposition(a.0),
                    n,
                    m,
                    k,
                    alpha,
                    address(b.1),
                    factors,
                    b.0.pitch,
                    b.0.batch_stride,
                    address(a.1),
                    factors,
                    a.0.pitch,
                    a.0.batch_stride,
                    beta,
                    address(c.1),
                    result,
                    c.0.pitch,
                    c.0.batch_stride,
                    batch,
                    compute,
                    blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            )
        })
    }
}

fn address(pointer: Pointer) -> *mut c_void {
    pointer as *mut c_void
}

fn transposition(matrix: Matrix) -> blas::cublasOperation_t {
    if matrix.is_transposed {
        blas::cublasOperation_t::CUBLAS_OP_T
    } else {
        blas::cublasOperation_t::CUBLAS_OP_N
    }
}
