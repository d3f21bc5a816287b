//! What calls into cuBLAS and cuBLASLt share: objects, statuses and arguments.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Result, anyhow};
use cudarc::cublas::sys as blas;
use cudarc::cublaslt::sys as lt;

use crate::runtime::cuda::driver::Pointer;
use crate::runtime::cuda::libraries::Library;
use crate::runtime::cuda::script::Matrix;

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
pub(super) use data_type;

pub fn check(status: blas::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| anyhow!("cuBLAS reports {status:?}"))
}

pub fn check_lt(status: lt::cublasStatus_t) -> Result<()> {
    status.result().map_err(|_| anyhow!("cuBLASLt reports {status:?}"))
}

/// One of the libraries' objects.
pub struct Handle<T>(pub *mut T, unsafe extern "C" fn(*mut T) -> i32);

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: it is live, and this is its one owner.
        unsafe { self.1(self.0) };
    }
}

impl<T> Handle<T> {
    /// # Safety
    /// `free` must name the function that destroys what `make` writes.
    pub unsafe fn new(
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

pub fn address(pointer: Pointer) -> *mut c_void {
    pointer as *mut c_void
}

pub fn transposition(matrix: Matrix) -> blas::cublasOperation_t {
    if matrix.is_transposed {
        blas::cublasOperation_t::CUBLAS_OP_T
    } else {
        blas::cublasOperation_t::CUBLAS_OP_N
    }
}
