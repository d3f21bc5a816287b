//! Products through cuBLASLt, which adds the bias and the residual and applies a ReLU on the way.

use std::ffi::c_void;

use anyhow::Result;
use cudarc::cublaslt::sys as lt;

use super::handle::{Handle, address, check_lt, data_type, transposition};
use super::{Blas, Ready, WORKSPACE_BYTES};
use crate::runtime::cuda::driver::{Pointer, Ring};
use crate::runtime::cuda::libraries::call;
use crate::runtime::cuda::script::{Fusion, Matrix, Place, Product, Region};
use crate::runtime::tensor::DType;

/// cuBLASLt fails on taller products, and on a bias that is less aligned.
const MAX_FUSED_ROWS: i32 = 1 << 20;
const BIAS_ALIGNMENT_BYTES: u64 = 16;

pub struct Fused {
    operation: Handle<lt::cublasLtMatmulDescOpaque_t>,
    /// Of `bᵀ`, `aᵀ` and `cᵀ`, as they are stored.
    layouts: [Handle<lt::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: lt::cublasLtMatmulAlgo_t,
}

impl Blas {
    pub(super) fn try_relu_of_nan(&self, ring: &mut Ring) -> Result<bool> {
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

    /// `None` if cuBLASLt has no kernel for it.
    pub(super) fn fuse(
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
        let loses_nan = has_relu && !self.relu_keeps_nan;
        if loses_nan || !bias.is_multiple_of(BIAS_ALIGNMENT_BYTES) || m > MAX_FUSED_ROWS {
            return Ok(None);
        }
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

    /// # Safety
    /// `alpha` and `beta` must point to numbers of the result's type.
    pub(super) unsafe fn run_fused(
        &self,
        Ready { matrices: [a, b, c], addend, .. }: &Ready,
        Fused { operation, layouts: [first, second, third], algorithm }: &Fused,
        [alpha, beta]: [*const c_void; 2],
    ) -> Result<()> {
        // SAFETY: the handles are live, the two numbers are read before it returns, and the rest is on the device.
        check_lt(unsafe {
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
        })
    }
}
