//! Whether there is memory for something large.
//!
//! The system grants more than it can fill, and kills the process that tries, so a request is first
//! held against what the machine and the control groups allow.

use std::path::Path;
use std::sync::LazyLock;
use std::{error, fmt, fs};

use memmap2::MmapMut;

/// Less than this is not worth asking the system about.
const LARGE_BYTES: usize = 16 << 20;

/// The error of a request for this many bytes.
#[derive(Debug)]
pub struct NoRoom(pub usize);

impl fmt::Display for NoRoom {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 as f64 {
            bytes @ ..1e9 => {
                write!(f, "there is not {:.0} MB of memory free", (bytes / 1e6).ceil())
            }
            bytes => write!(f, "there is not {:.1} GB of memory free", bytes / 1e9),
        }
    }
}

impl error::Error for NoRoom {}

/// Comes before a large allocation, which would abort if it failed. It takes no memory itself.
pub fn ensure_room(size_bytes: usize) -> Result<(), NoRoom> {
    static LIMIT_BYTES: LazyLock<usize> =
        LazyLock::new(|| limit_bytes(Path::new("/")).unwrap_or(isize::MAX as usize));
    let fits = size_bytes < LARGE_BYTES
        || (size_bytes <= LIMIT_BYTES.saturating_sub(held_bytes())
            && MmapMut::map_anon(size_bytes).is_ok());
    if fits { Ok(()) } else { Err(NoRoom(size_bytes)) }
}

/// The size that Linux gives for this process under `name`, such as `VmHWM:`.
pub fn own_bytes(name: &str) -> Option<usize> {
    listed_bytes(&fs::read_to_string("/proc/self/status").ok()?, name)
}

/// Mapped files do not count, since the system can take their pages back.
fn held_bytes() -> usize {
    own_bytes("RssAnon:").unwrap_or(0)
}

fn listed_bytes(list: &str, name: &str) -> Option<usize> {
    let kibibytes = list.lines().find_map(|it| it.strip_prefix(name)?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<usize>().ok()? << 10)
}

/// The most that this process could ever fill, as Linux's files under `root` have it.
fn limit_bytes(root: &Path) -> Option<usize> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let (sizes, groups) = (read("proc/meminfo".as_ref()), read("proc/self/cgroup".as_ref()));
    let size_bytes = |name| listed_bytes(&sizes, name);
    let mut least = size_bytes("MemTotal:")?;
    for line in groups.lines() {
        let (folder, file, group) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let cap = read(&Path::new(folder).join(group).join(file));
            least = least.min(cap.trim().parse().unwrap_or(least));
        }
    }
    Some(least + size_bytes("SwapTotal:").unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_the_tightest_cap_and_the_swap() {
        let root = tempfile::tempdir().unwrap();
        let limit_with = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            limit_bytes(root.path())
        };
        assert_eq!(limit_with("proc/self/cgroup", "4:memory:/old\n0::/outer/inner\n"), None);
        assert_eq!(limit_with("proc/meminfo", "MemTotal:  8 kB\nSwapTotal: 1 kB\n"), Some(9216));
        assert_eq!(limit_with("sys/fs/cgroup/outer/inner/memory.max", "max\n"), Some(9216));
        assert_eq!(limit_with("sys/fs/cgroup/outer/memory.max", "5000\n"), Some(6024));
        assert_eq!(limit_with("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"), Some(4024));
    }
}
