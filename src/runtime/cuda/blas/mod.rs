//! Matrix products through cuBLAS, and through cuBLASLt where that can apply the epilogue too.
//!
//! cuBLAS is column-major, so it is asked for `cᵀ = bᵀ × aᵀ`, which has the same bytes. Sums are in
//! the result's own type, and never in TF32.

mod fused;
mod handle;

use std::ffi::c_void;
use std::rc::Rc;

use anyhow::Result;
use cudarc::cublas::sys as blas;
use cudarc::cublaslt::sys as lt;
use fused::Fused;
use handle::{Handle, address, check, check_lt, data_type, transposition};

use super::driver::{Allocation, Gpu, Pointer, Ring};
use super::libraries::{Libraries, Library, call};
use super::script::{Matrix, Place, Product};
use crate::runtime::tensor::DType;

/// What NVIDIA advises for its largest cards. cuBLAS would otherwise allocate while a graph is captured.
const WORKSPACE_BYTES: usize = 32 << 20;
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
        if let Some(fusion) = product.fusion {
            let residual = fusion.residual.map(&locate);
            ready.fused = self.fuse(&ready, locate(fusion.bias), residual, fusion.has_relu)?;
            if ready.has_epilogue() {
                ready.addend = residual;
            }
        }
        Ok(ready)
    }

    pub fn run(&self, ready: &Ready) -> Result<()> {
        let Ready { matrices: [a, b, c], sizes, dtypes, addend, fused } = ready;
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
        if let Some(fused) = fused {
            // SAFETY: both numbers are of the result's type, and outlive the call.
            return unsafe { self.run_fused(ready, fused, [alpha, beta]) };
        }
        let [factors, result] = [factors, result].map(|it| data_type!(blas, it));
        // SAFETY: the handle is live, the two numbers are read before it returns, and the rest is on the device.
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
