//! The CPU back end: a kernel per primitive, for the widest instruction set that the machine has.
//!
//! Kernels compute in f32. Elementwise steps and moves also take the other types, and products f64
//! and bytes; anything else in those runs on the reference.

mod attention;
mod backend;
mod choice;
mod constants;
mod conv;
mod copy;
mod dots;
mod doubles;
mod eigen;
mod indexing;
mod integer;
mod isa;
mod kernel;
mod linear;
mod map;
mod math;
mod matmul;
mod memory;
mod noise;
mod normalize;
mod pairs;
mod peaks;
mod plain;
mod pool;
mod product;
mod reduce;
mod repacked;
mod scan;
mod softmax;
mod stack;
mod team;
mod top;

use anyhow::{Result, bail};
use backend::Cpu;
use fearless_simd::Level;
use isa::Portable;
#[cfg(test)]
pub use memory::IS_SANITIZED;

use super::backend::Backend;

/// The environment variable that caps the instruction set.
const ISA_VARIABLE: &str = "SHREW_ISA";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum IsaCap {
    Portable,
    Avx2,
    AvxVnni,
    Avx512,
}

impl IsaCap {
    fn from_environment() -> Result<Self> {
        let name = std::env::var_os(ISA_VARIABLE).unwrap_or_default();
        Ok(match name.to_string_lossy().to_lowercase().as_str() {
            "portable" => Self::Portable,
            "avx2" => Self::Avx2,
            "avx-vnni" => Self::AvxVnni,
            "avx512" | "" => Self::Avx512,
            _ => {
                bail!("{ISA_VARIABLE} is {name:?}, but must be avx512, avx-vnni, avx2 or portable")
            }
        })
    }
}

pub fn open(threads: usize) -> Result<Box<dyn Backend>> {
    open_capped(IsaCap::from_environment()?, threads)
}

#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn open_capped(cap: IsaCap, threads: usize) -> Result<Box<dyn Backend>> {
    let level = Level::new();
    #[cfg(target_arch = "x86_64")]
    match (level.as_avx512(), level.as_avx2()) {
        (Some(avx512), _) if cap >= IsaCap::Avx512 => Cpu::open(avx512, false, threads),
        (_, Some(avx2)) if cap >= IsaCap::Avx2 => {
            Cpu::open(avx2, cap >= IsaCap::AvxVnni && is_x86_feature_detected!("avxvnni"), threads)
        }
        _ => Cpu::open(Portable(level.as_sse2().expect("every x86-64 has SSE2")), false, threads),
    }
    #[cfg(not(target_arch = "x86_64"))]
    fearless_simd::dispatch!(level, simd => Cpu::open(Portable(simd), false, threads))
}

/// A back end for each instruction set that this machine has, and one with 16 lanes in any case.
#[cfg(test)]
pub fn every_isa(threads: usize) -> Vec<Box<dyn Backend>> {
    let caps = [IsaCap::Portable, IsaCap::Avx2, IsaCap::AvxVnni, IsaCap::Avx512];
    let mut all = Vec::from(caps.map(|cap| open_capped(cap, threads).unwrap()));
    all.dedup_by_key(|backend| backend.hardware());
    #[cfg(target_arch = "x86_64")]
    let wide = Cpu::open(isa::Wide(Level::new().as_sse2().unwrap()), false, threads);
    #[cfg(not(target_arch = "x86_64"))]
    let wide =
        fearless_simd::dispatch!(Level::new(), simd => Cpu::open(isa::Wide(simd), false, threads));
    all.push(wide.unwrap());
    all
}
