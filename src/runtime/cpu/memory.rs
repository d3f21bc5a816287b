//! Aligned memory, and the ways in which kernels see it.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use memmap2::{MmapMut, MmapRaw};

use crate::runtime::room::{NoRoom, ensure_room};
use crate::runtime::tensor::{Tensor, mapping};

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([f32; 16]);

// SAFETY: it is sixteen floats, with no padding.
unsafe impl Zeroable for CacheLine {}
// SAFETY: likewise.
unsafe impl Pod for CacheLine {}

/// Set by `.ci/sanitize`. A sanitizer knows the ends only of what the allocator gave out.
pub const IS_SANITIZED: bool = option_env!("SHREW_SANITIZED").is_some();
const HUGE_PAGE_BYTES: usize = 2 << 20;
const MAPPING_BYTES: usize = 32 * HUGE_PAGE_BYTES;

#[derive(Clone, Copy, PartialEq)]
pub enum Pages {
    /// Where the system has them. Blocks in them spread evenly over the cache's sets, so a step
    /// that fits the L2 cache stays there.
    Huge,
    /// For what only streams through the cache. A virtual machine hands free huge pages back to
    /// its host, and filling them again takes up to twice as long.
    Small,
}

/// Gives out zeroed memory, in blocks that lie side by side.
pub struct Heap {
    pages: Pages,
    unused: Option<Block>,
}

/// Part of a mapping, which goes when all its blocks have.
pub struct Block {
    mapping: Arc<dyn Send + Sync>,
    span: Span,
}

// SAFETY: a block's memory is tied to no thread.
unsafe impl Send for Block {}

impl Block {
    pub fn span(&self) -> Span {
        self.span
    }

    /// Only for a block whose span has not been given out.
    pub fn floats(&self) -> &[f32] {
        // SAFETY: the block keeps its mapping alive, and is then written only through `floats_mut`.
        unsafe { self.span.as_slice() }
    }

    pub fn floats_mut(&mut self) -> &mut [f32] {
        // SAFETY: likewise, and no other block overlaps it.
        unsafe { self.span.as_mut_slice() }
    }
}

impl Heap {
    pub fn new(pages: Pages) -> Self {
        Self { pages, unused: None }
    }

    pub fn allocate(&mut self, size_bytes: usize) -> Result<Block> {
        ensure_room(size_bytes)?;
        let taken = size_bytes.next_multiple_of(size_of::<CacheLine>());
        if IS_SANITIZED {
            let mut lines = vec![CacheLine::zeroed(); taken / size_of::<CacheLine>()];
            let span = Span::over_mut(bytemuck::cast_slice_mut(&mut lines));
            return Ok(Block { mapping: Arc::new(lines), span });
        }
        if taken > MAPPING_BYTES / 4 {
            return map(taken, self.pages);
        }
        let Block { mapping, span } = self
            .unused
            .take()
            .filter(|it| it.span.size_bytes >= taken)
            .map_or_else(|| map(MAPPING_BYTES, self.pages), Ok)?;
        self.unused = Some(Block {
            mapping: mapping.clone(),
            span: span.part(taken, span.size_bytes - taken),
        });
        Ok(Block { mapping, span: span.part(0, taken) })
    }
}

fn map(size_bytes: usize, pages: Pages) -> Result<Block> {
    let mapping =
        MmapMut::map_anon(size_bytes + HUGE_PAGE_BYTES).map_err(|_| NoRoom(size_bytes))?;
    let mapping = Arc::new(MmapRaw::from(mapping));
    if pages == Pages::Huge {
        // Small pages work too, so a refusal does not matter.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
    }
    let start = mapping.as_mut_ptr().map_addr(|at| at.next_multiple_of(HUGE_PAGE_BYTES));
    Ok(Block { mapping, span: Span { start, size_bytes } })
}

/// `bytes`, copied if they are not aligned for every element type.
pub fn aligned(bytes: Bytes) -> Result<Bytes> {
    if bytes.as_ptr().cast::<u64>().is_aligned() {
        return Ok(bytes);
    }
    ensure_room(bytes.len())?;
    let words: Vec<u64> = bytemuck::pod_collect_to_vec(&bytes);
    mapping::release(&bytes);
    Ok(Tensor::new(&[words.len()], words).bytes().slice(..bytes.len()))
}

/// The bytes from an operand's first element to its last.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: *mut u8,
    pub size_bytes: usize,
}

// SAFETY: a span is an address, and each use of it is unsafe.
unsafe impl Sync for Span {}

impl Span {
    /// For reading only.
    pub fn over(bytes: &[u8]) -> Self {
        let start = if bytes.is_empty() {
            std::ptr::dangling::<CacheLine>().cast()
        } else {
            bytes.as_ptr()
        };
        Self { start: start.cast_mut(), size_bytes: bytes.len() }
    }

    pub fn over_mut(floats: &mut [f32]) -> Self {
        Self { size_bytes: size_of_val(floats), start: floats.as_mut_ptr().cast() }
    }

    pub fn part(self, offset_bytes: usize, size_bytes: usize) -> Self {
        assert!(offset_bytes + size_bytes <= self.size_bytes || size_bytes == 0);
        Self { start: self.start.wrapping_add(offset_bytes), size_bytes }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.size_bytes.min(other.size_bytes) > 0
            && self.start < other.start.wrapping_add(other.size_bytes)
            && other.start < self.start.wrapping_add(self.size_bytes)
    }

    /// # Safety
    /// For `'a`, the allocation must live and nothing may write to these bytes.
    pub unsafe fn as_slice<'a, T: Pod>(self) -> &'a [T] {
        // SAFETY: the caller's promise.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.start, self.size_bytes) })
    }

    /// # Safety
    /// For `'a`, the allocation must live and nothing else may touch these bytes.
    pub unsafe fn as_mut_slice<'a, T: Pod>(self) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.start, self.size_bytes)
        })
    }
}

/// The operands of a running step.
pub struct Operands<'a> {
    inputs: &'a [Span],
    outputs: &'a [Span],
}

impl<'a> Operands<'a> {
    /// # Safety
    /// The spans must be live, used by nothing else for `'a`, and no two outputs may overlap.
    pub unsafe fn new(inputs: &'a [Span], outputs: &'a [Span]) -> Self {
        Self { inputs, outputs }
    }

    /// Empty if there is no such input.
    pub fn input<T: Pod>(&self, index: usize) -> &'a [T] {
        // SAFETY: `output` hands out nothing that overlaps an input.
        self.inputs.get(index).map_or(&[], |span| unsafe { span.as_slice() })
    }

    pub fn last_input<T: Pod>(&self) -> &'a [T] {
        self.input(self.inputs.len() - 1)
    }

    /// The next output, or an empty slice after the last.
    pub fn output<T: Pod>(&mut self) -> &'a mut [T] {
        let Some(span) = self.outputs.split_off_first() else { return &mut [] };
        assert!(
            !self.inputs.iter().any(|input| input.overlaps(*span)),
            "this step is not in place"
        );
        // SAFETY: it overlaps no other operand, and is handed out once.
        unsafe { span.as_mut_slice() }
    }

    /// The inputs and outputs, for a kernel that can run in place.
    pub fn into_spans(self) -> (&'a [Span], &'a [Span]) {
        (self.inputs, self.outputs)
    }
}

/// Floats to write to, which threads can share if they write to different ones.
pub struct Canvas<'a> {
    start: *mut f32,
    len: usize,
    borrowed: PhantomData<&'a mut [f32]>,
}

// SAFETY: a shared reference offers only `share`, which is unsafe.
unsafe impl Sync for Canvas<'_> {}

impl<'a> Canvas<'a> {
    pub fn new(values: &'a mut [f32]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrowed: PhantomData }
    }

    /// # Safety
    /// No element may be touched through two shares at once.
    pub unsafe fn share(&self) -> Canvas<'_> {
        Canvas { ..*self }
    }

    pub fn skip(&mut self, count: usize) -> Canvas<'_> {
        assert!(count <= self.len);
        Canvas { start: self.start.wrapping_add(count), len: self.len - count, ..*self }
    }

    pub fn first(&mut self, count: usize) -> &mut [f32] {
        // SAFETY: they lie within the canvas, and whoever shares it touches other floats.
        unsafe { std::slice::from_raw_parts_mut(self.reach(count), count) }
    }

    /// The start, once it is checked that `extent` floats lie there.
    pub fn reach(&mut self, extent: usize) -> *mut f32 {
        assert!(extent <= self.len);
        self.start
    }
}

/// Working memory, which grows to the most that has been asked of it.
#[derive(Default)]
pub struct Scratch(Vec<CacheLine>);

impl Scratch {
    /// Aligned areas of these sizes, holding whatever was left there.
    pub fn areas<const N: usize>(&mut self, floats: [usize; N]) -> [&mut [f32]; N] {
        let needed = floats.iter().map(|count| count.div_ceil(16)).sum();
        if self.0.len() < needed {
            self.grow(needed);
        }
        let mut rest: &mut [f32] = bytemuck::cast_slice_mut(&mut self.0);
        floats.map(|count| {
            let area;
            (area, rest) = std::mem::take(&mut rest).split_at_mut(count.next_multiple_of(16));
            &mut area[..count]
        })
    }

    /// Unwinds with [`NoRoom`] if it cannot, since a part of a kernel has no result to put that in.
    #[cold]
    fn grow(&mut self, lines: usize) {
        if let Err(no_room) = ensure_room(lines.saturating_mul(size_of::<CacheLine>())) {
            resume_unwind(Box::new(no_room));
        }
        self.0.resize(lines, CacheLine::zeroed());
    }
}

/// Does `work`, and fails if some [`Scratch`] cannot grow meanwhile.
pub fn within_memory<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|cause| match cause.downcast::<NoRoom>() {
        Ok(no_room) => Err((*no_room).into()),
        Err(panic) => resume_unwind(panic),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = ".ci/sanitize runs it, to show that a stray access is caught"]
    fn a_read_past_a_block() {
        let block = Heap::new(Pages::Small).allocate(64).unwrap();
        // SAFETY: without a sanitizer, the byte is within the heap's mapping. With one, it is caught.
        assert_eq!(unsafe { block.span().start.add(64).read_volatile() }, 0);
    }
}
