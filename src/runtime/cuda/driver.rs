//! The driver's objects, each freed when it is dropped. All work goes into one stream, but NCCL's.
//!
//! Nothing here can leave its thread, on which the GPU's context is current.

use std::ffi::{CStr, CString, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};

use super::script::THREADS;
use crate::runtime::backend::OutOfMemory;

/// An address on the device.
pub type Pointer = u64;

fn check(status: CUresult) -> Result<()> {
    status.result().map_err(|error| {
        let meaning = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
        anyhow!("the NVIDIA driver reports: {meaning} ({status:?})")
    })
}

/// What `call` writes over `initial`.
fn query<T>(mut initial: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    check(call(&raw mut initial)).map(|()| initial)
}

/// What a GPU is.
#[derive(Clone, Debug)]
pub struct Card {
    pub number: usize,
    pub name: String,
    /// Its compute capability, such as 90.
    pub architecture: i32,
    pub memory_bytes: usize,
    /// The latest major version of CUDA that the driver takes.
    pub driver_major: i32,
    device: sys::CUdevice,
}

impl Card {
    /// As `--device` names it.
    pub fn device_name(&self) -> String {
        format!("cuda:{}", self.number)
    }
}

/// cudarc loads the driver, and panics if that is missing, so this comes before any other call.
fn has_driver() -> bool {
    // SAFETY: NVIDIA's libraries may be loaded at any time, on any thread.
    unsafe { sys::is_culib_present() }
}

/// As Linux lists it, with or without a driver.
fn has_nvidia_card() -> bool {
    let is_card = |device: PathBuf| {
        let read = |name| std::fs::read_to_string(device.join(name)).unwrap_or_default();
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
    };
    std::fs::read_dir("/sys/bus/pci/devices")
        .into_iter()
        .flatten()
        .flatten()
        .any(|it| is_card(it.path()))
}

/// `None` if there is no sign of any. Fails if there is one that the driver cannot reach.
pub fn cards() -> Result<Option<Vec<Card>>> {
    if !has_driver() {
        ensure!(
            !has_nvidia_card(),
            "there is an NVIDIA card, but its driver (libcuda.so.1) cannot be found; install that"
        );
        return Ok(None);
    }
    // SAFETY: the driver is present, and this call takes no pointer.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(Some(Vec::new())),
        status => check(status)?,
    }
    // SAFETY: each call writes one value of the type that it is given, or a name within its buffer.
    unsafe {
        let driver_major = query(0, |it| sys::cuDriverGetVersion(it))? / 1000;
        let cards = (0..query(0, |it| sys::cuDeviceGetCount(it))?).map(|number| {
            let device = query(0, |it| sys::cuDeviceGet(it, number))?;
            let name = query([0_u8; 256], |it| sys::cuDeviceGetName(it.cast(), 255, device))?;
            let [major, minor] = [
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            ]
            .map(|attribute| query(0, |it| sys::cuDeviceGetAttribute(it, attribute, device)));
            Ok(Card {
                number: number as usize,
                name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into(),
                architecture: 10 * major? + minor?,
                memory_bytes: query(0, |it| sys::cuDeviceTotalMem_v2(it, device))?,
                driver_major,
                device,
            })
        });
        cards.collect::<Result<_>>().map(Some)
    }
}

pub struct Gpu {
    pub card: Card,
    pub stream: sys::CUstream,
}

/// One of the driver's objects.
pub struct Owned<T: Copy> {
    pub raw: T,
    free: unsafe fn(T) -> CUresult,
    gpu: Rc<Gpu>,
}

pub type Allocation = Owned<Pointer>;
pub type Event = Owned<sys::CUevent>;
pub type Graph = Owned<sys::CUgraphExec>;

pub struct Function {
    raw: sys::CUfunction,
    _module: Owned<sys::CUmodule>,
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // Work that is queued may still use it. An error has been reported by now, or will be.
        let _ = self.gpu.wait();
        // SAFETY: it is live, and this is its one owner.
        unsafe { (self.free)(self.raw) };
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: `open` made or retained both, and all that used them is gone.
        unsafe {
            sys::cuStreamDestroy_v2(self.stream);
            sys::cuDevicePrimaryCtxRelease_v2(self.card.device);
        }
    }
}

impl Event {
    /// It is reached once all that `stream` holds now is done.
    pub fn record_in(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the event is live, and the driver checks the stream.
        check(unsafe { sys::cuEventRecord(self.raw, stream) })
    }

    /// What goes into `stream` from now on waits until it is reached.
    pub fn hold_up(&self, stream: sys::CUstream) -> Result<()> {
        // SAFETY: likewise.
        check(unsafe { sys::cuStreamWaitEvent(stream, self.raw, 0) })
    }
}

fn new_stream() -> Result<sys::CUstream> {
    let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: it writes one handle.
    query(null_mut(), |it| unsafe { sys::cuStreamCreate(it, flags) })
}

impl Gpu {
    pub fn open(card: Card) -> Result<Rc<Self>> {
        // SAFETY: a card shows that the driver is ready, and each call writes one handle.
        unsafe {
            let context = query(null_mut(), |it| sys::cuDevicePrimaryCtxRetain(it, card.device))?;
            check(sys::cuCtxSetCurrent(context))?;
        }
        let stream = new_stream()?;
        Ok(Rc::new(Self { card, stream }))
    }

    fn own<T: Copy>(self: &Rc<Self>, raw: T, free: unsafe fn(T) -> CUresult) -> Owned<T> {
        Owned { raw, free, gpu: self.clone() }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    pub fn free_bytes(&self) -> usize {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes the two sizes, or on failure leaves them.
        unsafe { sys::cuMemGetInfo_v2(&raw mut free, &raw mut total) };
        free
    }

    /// Aligned to 256 bytes.
    pub fn allocate(self: &Rc<Self>, size_bytes: usize) -> Result<Allocation> {
        let mut pointer = 0;
        // SAFETY: it writes one address.
        match unsafe { sys::cuMemAlloc_v2(&raw mut pointer, size_bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                bail!(OutOfMemory { needed_bytes: size_bytes, free_bytes: self.free_bytes() })
            }
            status => check(status).map(|()| self.own(pointer, sys::cuMemFree_v2)),
        }
    }

    pub fn allocate_zeroed(self: &Rc<Self>, size_bytes: usize) -> Result<Allocation> {
        let memory = self.allocate(size_bytes)?;
        self.clear(memory.raw, size_bytes.max(1)).map(|()| memory)
    }

    pub fn clear(&self, at: Pointer, size_bytes: usize) -> Result<()> {
        // SAFETY: it touches no memory of the host's.
        check(unsafe { sys::cuMemsetD8Async(at, 0, size_bytes, self.stream) })
    }

    pub fn copy(&self, from: Pointer, to: Pointer, size_bytes: usize) -> Result<()> {
        // SAFETY: it touches no memory of the host's.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, size_bytes, self.stream) })
    }

    /// Waits for all that is queued.
    pub fn read(&self, from: Pointer, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: it writes within `bytes`, which stays borrowed until the copy is done.
        check(unsafe {
            sys::cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), self.stream)
        })?;
        self.wait()
    }

    /// `image` is NVRTC's.
    pub fn load(self: &Rc<Self>, image: &[u8], name: &str) -> Result<Function> {
        let name = CString::new(name)?;
        // SAFETY: the image is whole, the name ends in a zero, and each call writes one handle.
        unsafe {
            let module = query(null_mut(), |it| sys::cuModuleLoadData(it, image.as_ptr().cast()))?;
            let module = self.own(module, sys::cuModuleUnload);
            let raw =
                query(null_mut(), |it| sys::cuModuleGetFunction(it, module.raw, name.as_ptr()))?;
            Ok(Function { raw, _module: module })
        }
    }

    /// `arguments` must be as many as the function's parameters, none of which is wider.
    pub fn launch(&self, function: &Function, blocks: usize, arguments: &[u64]) -> Result<()> {
        let blocks = i32::try_from(blocks).context("a grid may have at most 2³¹ blocks")? as u32;
        let mut places =
            Vec::from_iter(arguments.iter().map(|it| std::ptr::from_ref(it) as *mut c_void));
        let (threads, parameters) = (THREADS as u32, places.as_mut_ptr());
        // SAFETY: the driver copies each parameter from its place before it returns.
        check(unsafe {
            sys::cuLaunchKernel(
                function.raw,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                self.stream,
                parameters,
                null_mut(),
            )
        })
    }

    /// Records what `queue` puts in the stream, and runs none of it. It must neither wait nor allocate.
    pub fn capture(self: &Rc<Self>, queue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live.
        check(unsafe { sys::cuStreamBeginCapture_v2(self.stream, mode) })?;
        let queued = queue();
        // SAFETY: it writes one handle. The capture must end even if queueing failed.
        let graph = query(null_mut(), |it| unsafe { sys::cuStreamEndCapture(self.stream, it) });
        let graph = queued.and(graph.map(|it| self.own(it, sys::cuGraphDestroy)))?;
        // SAFETY: the graph is live, and it writes one handle.
        let ready =
            query(null_mut(), |it| unsafe { sys::cuGraphInstantiateWithFlags(it, graph.raw, 0) })?;
        Ok(self.own(ready, sys::cuGraphExecDestroy))
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both are live.
        check(unsafe { sys::cuGraphLaunch(graph.raw, self.stream) })
    }

    pub fn event(self: &Rc<Self>) -> Result<Event> {
        // SAFETY: it writes one handle.
        let event = query(null_mut(), |it| unsafe { sys::cuEventCreate(it, 0) })?;
        Ok(self.own(event, sys::cuEventDestroy_v2))
    }

    pub fn side_stream(self: &Rc<Self>) -> Result<Owned<sys::CUstream>> {
        Ok(self.own(new_stream()?, sys::cuStreamDestroy_v2))
    }

    /// Between two events that have both been reached.
    pub fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
        // SAFETY: that is the function's type. cudarc has only a later version, which early drivers lack.
        let ms = unsafe {
            let elapsed = sys::culib().get::<Elapsed>("cuEventElapsedTime")?;
            query(0.0, |it| elapsed(it, start.raw, end.raw))?
        };
        Ok(Duration::from_secs_f32(ms.max(0.0) / 1e3))
    }
}

/// Pinned memory that writes pass through, since the driver may wait before it copies from any other.
pub struct Ring {
    memory: Owned<*mut c_void>,
    used_bytes: usize,
}

impl Ring {
    const SIZE_BYTES: usize = 16 << 20;

    pub fn new(gpu: &Rc<Gpu>) -> Result<Self> {
        // SAFETY: it writes one address.
        let memory =
            query(null_mut(), |it| unsafe { sys::cuMemAllocHost_v2(it, Self::SIZE_BYTES) })?;
        Ok(Self { memory: gpu.own(memory, sys::cuMemFreeHost), used_bytes: 0 })
    }

    /// Waits only when it has gone round.
    pub fn write(&mut self, mut to: Pointer, bytes: &[u8]) -> Result<()> {
        let gpu = &self.memory.gpu;
        for part in bytes.chunks(Self::SIZE_BYTES / 4) {
            if self.used_bytes + part.len() > Self::SIZE_BYTES {
                gpu.wait()?;
                self.used_bytes = 0;
            }
            // SAFETY: the part fits, and no copy that is queued reads from there.
            unsafe {
                let place = self.memory.raw.add(self.used_bytes);
                place.copy_from_nonoverlapping(part.as_ptr().cast(), part.len());
                check(sys::cuMemcpyHtoDAsync_v2(to, place, part.len(), gpu.stream))?;
            }
            self.used_bytes += part.len().next_multiple_of(64);
            to += part.len() as u64;
        }
        Ok(())
    }
}
