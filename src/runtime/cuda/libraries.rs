//! Finds and loads NVRTC, cuBLAS and NCCL. cudarc would take the first that it finds, of any version.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::driver::Card;

/// The major versions of CUDA that shrew runs on, the newest first.
const MAJORS: [i32; 2] = [13, 12];
/// CUDA 13 has dropped those before it.
const LEAST_ARCHITECTURE_OF_13: i32 = 75;

/// It stays loaded.
#[derive(Clone, Copy)]
pub struct Library(&'static libloading::Library);

pub struct Libraries {
    pub nvrtc: Library,
    pub cublas: Library,
    pub cublas_lt: Library,
}

impl Library {
    fn open(path: &Path) -> Option<Self> {
        // SAFETY: it is one of NVIDIA's, which may be loaded at any time, on any thread.
        Some(Self(Box::leak(unsafe { libloading::Library::new(path) }.ok()?.into())))
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(self, name: &str) -> F {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        *unsafe { self.0.get(name) }.expect("shrew calls only what CUDA 12.0 has")
    }
}

/// Calls a function in a [`Library`]. The branch that is never taken holds it to cudarc's declaration.
macro_rules! call {
    (@any $bound:ident) => { _ };
    (@bind $library:expr, $sys:ident::$name:ident [$($bound:ident)*] $next:expr, $($rest:expr,)*) => {{
        let argument = $next;
        call!(@bind $library, $sys::$name [$($bound)* argument] $($rest,)*)
    }};
    (@bind $library:expr, $sys:ident::$name:ident [$($bound:ident)*]) => {{
        let function: unsafe extern "C" fn($(call!(@any $bound)),*) -> _ = $library.function(stringify!($name));
        if false { $sys::$name($($bound),*) } else { function($($bound),*) }
    }};
    ($library:expr, $sys:ident::$name:ident($($given:expr),* $(,)?)) => {
        call!(@bind $library, $sys::$name [] $($given,)*)
    };
}
pub(super) use call;

/// Of the latest major version that suits both the card and its driver.
pub fn load(&Card { driver_major, architecture, .. }: &Card) -> Result<Libraries> {
    let latest =
        if architecture < LEAST_ARCHITECTURE_OF_13 { driver_major.min(12) } else { driver_major };
    let majors = Vec::from_iter(MAJORS.into_iter().filter(|&it| it <= latest));
    ensure!(
        !majors.is_empty(),
        "the NVIDIA driver is for CUDA {driver_major}; update it to version 525 or later"
    );
    let places = || majors.iter().flat_map(|&major| search_path().map(move |it| (it, major)));
    let nvrtc = places().find_map(|(folder, major)| {
        let nvrtc = Library::open(&folder.join(file_name("nvrtc", major)))?;
        load_builtins(nvrtc, &folder);
        Some(nvrtc)
    });
    let cublas = places().find_map(|(folder, major)| {
        let open = |name| Library::open(&folder.join(file_name(name, major)));
        Some((open("cublasLt")?, open("cublas")?))
    });
    if let Some((nvrtc, (cublas_lt, cublas))) = nvrtc.zip(cublas) {
        return Ok(Libraries { nvrtc, cublas, cublas_lt });
    }
    let both = [
        (nvrtc.is_none(), "NVRTC", "nvidia-cuda-nvrtc"),
        (cublas.is_none(), "cuBLAS", "nvidia-cublas"),
    ];
    let missing = both.into_iter().filter(|it| it.0).map(|it| (it.1, package(it.2, majors[0])));
    let (names, packages): (Vec<_>, Vec<_>) = missing.unzip();
    bail!(
        "{} cannot be found; run `pip install {}`, or install the toolkit of CUDA {}",
        names.join(" and "),
        packages.join(" "),
        majors[0]
    )
}

pub fn nccl(card: &Card) -> Result<Library> {
    let found = search_path().find_map(|folder| Library::open(&folder.join("libnccl.so.2")));
    found.with_context(|| {
        format!(
            "NCCL cannot be found; run `pip install nvidia-nccl-cu{}`",
            card.driver_major.min(MAJORS[0])
        )
    })
}

/// The empty folder comes first, and leaves the search to the system's loader.
fn search_path() -> impl Iterator<Item = PathBuf> {
    [PathBuf::new()].into_iter().chain(std::iter::once_with(folders).flatten())
}

fn file_name(name: &str, major: i32) -> String {
    match name {
        "nvrtc" if cfg!(windows) => format!("nvrtc64_{major}0_0.dll"),
        _ if cfg!(windows) => format!("{name}64_{major}.dll"),
        _ => format!("lib{name}.so.{major}"),
    }
}

/// The major and the minor one.
pub fn nvrtc_version(nvrtc: Library) -> [i32; 2] {
    use cudarc::nvrtc::sys;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: it writes the two numbers, and fails only for a null pointer.
    unsafe { call!(nvrtc, sys::nvrtcVersion(&raw mut major, &raw mut minor)) };
    [major, minor]
}

/// NVRTC asks the loader for these by name, and that of 13.0 does not say to look beside itself.
fn load_builtins(nvrtc: Library, folder: &Path) {
    let [major, minor] = nvrtc_version(nvrtc);
    Library::open(&folder.join(format!("libnvrtc-builtins.so.{major}.{minor}")));
}

fn package(name: &str, major: i32) -> String {
    if major == 12 { format!("{name}-cu12") } else { format!("'{name}=={major}.*'") }
}

/// Where pip, conda and the toolkit put libraries that the loader does not search.
fn folders() -> Vec<PathBuf> {
    let named = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].map(env::var_os);
    let path = env::var_os("PATH").unwrap_or_default();
    let of_path = env::split_paths(&path).filter_map(|it| Some(it.parent()?.to_owned()));
    let usual =
        dirs::home_dir().map(|it| it.join(".local")).into_iter().chain(["/usr/local/cuda".into()]);
    let prefixes = named.into_iter().flatten().map(PathBuf::from).chain(of_path).chain(usual);
    let within = |prefix: PathBuf| {
        let root = glob::Pattern::escape(&prefix.to_string_lossy());
        let packages = glob::glob(&format!("{root}/lib*/python3*/*-packages/nvidia/*/lib"));
        packages.into_iter().flatten().flatten().chain(["lib64", "lib"].map(|it| prefix.join(it)))
    };
    prefixes.filter(|it| it.is_absolute()).flat_map(within).collect()
}
