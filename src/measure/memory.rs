//! The most memory that this process has held, mapped weights included. Only Linux tells.

use std::fs;

use crate::runtime::room;

pub fn peak_bytes() -> Option<u64> {
    room::own_bytes("VmHWM:").map(|it| it as u64)
}

/// Starts the peak again from what is held now. Says whether the system allowed it.
pub fn reset_peak() -> bool {
    fs::write("/proc/self/clear_refs", "5").is_ok()
}
