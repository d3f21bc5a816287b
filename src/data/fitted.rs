//! Images at the size of a model. They are decoded once, and wait in a temporary file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use super::pixels::Levels;
use super::{ImageSet, Listener, image};
use crate::model::ImagePreprocessing;

const IMAGES_PER_READER: usize = 8;

/// Where images are at their own size.
pub enum Origin {
    Memory(ImageSet),
    Files(Vec<PathBuf>),
}

impl Origin {
    fn count(&self) -> usize {
        match self {
            Self::Memory(set) => set.len(),
            Self::Files(paths) => paths.len(),
        }
    }

    fn read(&self, index: usize, image: &ImagePreprocessing) -> Result<Vec<u8>> {
        match self {
            Self::Memory(set) => Ok(image::refit(set.pixels(index), set.sample_shape(), image)),
            Self::Files(paths) => image::read(&paths[index], image),
        }
    }
}

/// None of its images stays in memory.
pub struct Fitted {
    origin: Arc<Origin>,
    image: ImagePreprocessing,
    /// Those that can be read.
    pub(super) indices: Vec<usize>,
    /// The first of them, and how many.
    kept: Option<(Mutex<File>, usize)>,
    threads: usize,
    pub levels: Levels,
    pub checksum: u32,
}

impl Fitted {
    /// Of the first that can be read, up to `most`. Up to `most_bytes` of them are kept.
    pub(super) fn new(
        origin: Arc<Origin>,
        most: usize,
        image: &ImagePreprocessing,
        (threads, most_bytes): (usize, usize),
        listener: &mut dyn Listener,
    ) -> Result<Self> {
        let count = origin.count();
        let mut it = Self {
            origin,
            image: image.clone(),
            indices: Vec::new(),
            // Without one, all is decoded again.
            kept: tempfile::tempfile().ok().map(|file| (file.into(), 0)),
            threads,
            levels: Levels::new(image.shape()),
            checksum: 0,
        };
        listener.begin("Reading the images", count.min(most) as u64);
        let mut left = 0..count;
        while !left.is_empty() && it.indices.len() < most {
            let wanted = (threads * IMAGES_PER_READER).min(most - it.indices.len());
            let group = Vec::from_iter(left.by_ref().take(wanted));
            for (&index, sample) in group.iter().zip(it.decode(group.clone())) {
                match sample {
                    Ok(bytes) => it.admit(index, &bytes, most_bytes),
                    Err(cause) => listener.warn(format!("{cause:#}; it is left out")),
                }
            }
            listener.advance(group.len());
        }
        ensure!(!it.indices.is_empty(), "none of its images can be read");
        Ok(it)
    }

    fn admit(&mut self, index: usize, bytes: &[u8], most_bytes: usize) {
        if let Some((file, count)) = self.kept.as_mut().filter(|it| it.1 == self.indices.len()) {
            let fits = (*count + 1) * bytes.len() <= most_bytes;
            *count +=
                usize::from(fits && file.get_mut().is_ok_and(|it| it.write_all(bytes).is_ok()));
        }
        self.indices.push(index);
        self.levels.add(bytes);
        self.checksum = crc32c::crc32c_append(self.checksum, bytes);
    }

    fn decode(&self, indices: Vec<usize>) -> Vec<Result<Vec<u8>>> {
        image::in_parallel(indices, self.threads, |index| self.origin.read(index, &self.image))
    }

    pub fn shape(&self) -> [usize; 3] {
        self.image.shape()
    }

    fn kept_count(&self) -> usize {
        self.kept.as_ref().map_or(0, |it| it.1)
    }

    pub fn are_all_kept(&self) -> bool {
        self.kept_count() == self.indices.len()
    }

    /// One after another.
    pub fn take(&self, samples: &[usize]) -> Result<Vec<u8>> {
        let size: usize = self.shape().iter().product();
        let unkept =
            samples.iter().filter(|&&it| it >= self.kept_count()).map(|&it| self.indices[it]);
        let (mut decoded, mut bytes) =
            (self.decode(unkept.collect()).into_iter(), vec![0; samples.len() * size]);
        for (&sample, to) in samples.iter().zip(bytes.chunks_mut(size)) {
            match self.kept.as_ref().filter(|it| sample < it.1) {
                Some((file, _)) => {
                    let mut file = file.lock().expect("no reader panics");
                    file.seek(SeekFrom::Start((sample * size) as u64))
                        .and_then(|_| file.read_exact(to))?;
                }
                None => to.copy_from_slice(&decoded.next().expect("there is one for each")?),
            }
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_are_the_same_whether_they_were_kept_or_not() {
        let levels = Vec::from_iter((0..5).flat_map(|it| [50 * it; 4]));
        let set = ImageSet::new([1, 2, 2], levels, vec![0; 5]).unwrap();
        let image = ImagePreprocessing { height: 1, width: 3, ..set.preprocessing() };
        let origin = Arc::new(Origin::Memory(set));
        for most_bytes in [0, 7, 15] {
            let fitted =
                Fitted::new(origin.clone(), 5, &image, (2, most_bytes), &mut Vec::new()).unwrap();
            assert_eq!(fitted.are_all_kept(), most_bytes == 15);
            assert_eq!(
                fitted.take(&[4, 1, 2, 0]).unwrap(),
                [[200; 3], [50; 3], [100; 3], [0; 3]].concat()
            );
        }
    }
}
