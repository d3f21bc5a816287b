//! The devices, and what keeps any from being used.

use anyhow::Result;
use serde_json::json;

use super::Args;
use crate::commands::context::Context;
use crate::commands::flags::Machine;
use crate::report::text::printable;
use crate::report::units::bytes;
use crate::runtime::{Device, cuda};

pub fn run(args: &Args) -> Result<()> {
    let machine = Machine { device: None, ..args.machine };
    let mut context = Context::open(&machine, Device::Cpu, &args.reporting, &[], &[])?;
    let cpu =
        json!({"name": "cpu", "hardware": context.session.backend().hardware(), "usable": true});
    let (mut devices, mut lines) = (vec![cpu], vec![context.machine()]);
    let (cards, problem) = match cuda::cards() {
        Ok(Some(cards)) if cards.is_empty() => (cards, Some(cuda::NO_CARD.into())),
        Ok(Some(cards)) => (cards, None),
        Ok(None) => (Vec::new(), Some(cuda::NO_DRIVER.into())),
        Err(cause) => (Vec::new(), Some(format!("{cause:#}"))),
    };
    for card in cards {
        let (name, libraries) =
            (card.device_name(), cuda::libraries_for(&card).map_err(|it| format!("{it:#}")));
        let state = libraries.clone().unwrap_or_else(|cause| format!("cannot be used: {cause}"));
        lines.push(format!(
            "{name}: {}, {}\n  {state}",
            printable(&card.name),
            bytes(card.memory_bytes as u64)
        ));
        devices.push(json!({
            "name": name,
            "hardware": card.name,
            "memory_bytes": card.memory_bytes,
            "usable": libraries.is_ok(),
            "libraries": libraries.as_ref().ok(),
            "problem": libraries.as_ref().err(),
        }));
    }
    lines.extend(problem.as_ref().map(|it| format!("cuda: none: {it}")));
    context.conclude(json!({"devices": devices, "cuda_problem": problem}), &lines.join("\n"))
}
