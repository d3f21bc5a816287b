//! What is larger than memory is refused on the CPU, and never tried.

use anyhow::Result;

use crate::runtime::program::{Builder, Type, Value, Window};
use crate::runtime::tensor::DType;
use crate::runtime::{Device, Session};

fn refusal(shape: &[usize], body: impl Fn(&mut Builder, Value) -> Result<Value>) -> String {
    let mut b = Builder::default();
    let x = b.input(Type::new(DType::F32, shape));
    let y = body(&mut b, x).unwrap();
    let outcome = Session::open(Device::Cpu, 1).unwrap().compile(b.finish(&[y]));
    format!("{:#}", outcome.err().expect("it must be refused"))
}

#[test]
fn a_tensor_larger_than_memory_is_refused() {
    let of = Type::new(DType::F32, &[1_000_000, 1_000_000, 1000]);
    let error = Session::open(Device::Cpu, 1).unwrap().reserve("all", &of).unwrap_err();
    assert_eq!(error.to_string(), "there is not 4000000.0 GB of memory free");
}

#[test]
fn pooling_whose_windows_outnumber_memory_is_refused() {
    // 2000² windows of 1000² taps, at 8 bytes each.
    let window = Window { stride: [1, 1], ..Window::tiling([1000, 1000]) };
    let error = refusal(&[1, 1, 2999, 2999], |b, x| Ok(b.max_pool(window, x)?[0]));
    assert!(error.ends_with("there is not 32000.0 GB of memory free"), "{error}");
}
