//! Images with classes: a folder with a subfolder for each class, or a set that is in memory.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};

use super::pixels::Levels;
use super::{Column, Dataset, ImageSet, Listener, Unit, files, image};
use crate::data::spelling;
use crate::formats::export::some_of;
use crate::model::{Card, Fit, ImagePreprocessing, natural_order};
use crate::runtime::tensor::Tensor;

/// Images are kept as they were fitted, in a temporary file of up to this size. The rest are decoded
/// again for each epoch.
const MAX_KEPT_BYTES: usize = 2 << 30;
/// The side that photos are brought to, for a network that takes any.
const USUAL_SIDE: usize = 64;
const PROBES: usize = 16;
const IMAGES_PER_READER: usize = 8;

/// The classes that data names.
#[derive(Clone, Debug, PartialEq)]
pub struct Classes {
    pub names: Vec<String>,
    /// Whether a model may know them by their places alone.
    pub are_numbered: bool,
}

impl Classes {
    pub fn named(names: impl IntoIterator<Item = String>) -> Self {
        let mut names = Vec::from_iter(BTreeSet::from_iter(names));
        names.sort_by(|a, b| natural_order(a).cmp(&natural_order(b)));
        Self { are_numbered: names.iter().enumerate().all(|(at, it)| *it == at.to_string()), names }
    }

    /// `labels` name the first of them.
    pub fn numbered(count: usize, labels: &[&str]) -> Self {
        let name =
            |class: usize| labels.get(class).map_or_else(|| class.to_string(), |&it| it.into());
        Self { names: (0..count).map(name).collect(), are_numbered: true }
    }

    /// Whether their numbers may stand for the model's classes, in order.
    pub fn go_by_place(&self, card: &Card) -> bool {
        self.are_numbered && !has_own_numbers(card)
    }

    /// The model's number for each, if it has all their names.
    pub fn by_name(&self, card: &Card) -> Option<Vec<usize>> {
        let has_own_numbers = has_own_numbers(card);
        let number = |name: &str| {
            name.parse().ok().filter(|&it| it >= card.labels.len() && !has_own_numbers)
        };
        let spelt = Vec::from_iter(card.labels.iter().map(|it| spelling::of_class(it)));
        let place = |name: &String| {
            let (exact, plain) =
                (card.labels.iter().position(|it| it == name), spelling::of_class(name));
            exact.or_else(|| spelt.iter().position(|it| *it == plain)).or_else(|| number(name))
        };
        self.names.iter().map(place).collect()
    }

    /// The model's number for each.
    pub fn in_model(&self, card: &Card) -> Result<Vec<usize>> {
        match self
            .by_name(card)
            .filter(|it| !self.are_numbered || it.iter().all(|&it| it < card.labels.len()))
        {
            Some(numbers) => Ok(numbers),
            None if self.go_by_place(card) => Ok((0..self.names.len()).collect()),
            None if card.labels.is_empty() => {
                bail!("the model does not name its classes; name them with --labels")
            }
            None => {
                let unknown =
                    Vec::from_iter(self.names.iter().filter(|it| !card.labels.contains(it)));
                bail!(
                    "the model has no class {}; it has {}",
                    some_of(&unknown),
                    some_of(&card.labels)
                )
            }
        }
    }
}

/// As ratings from 1 to 5 are: its classes are called by numbers that are not their places.
fn has_own_numbers(card: &Card) -> bool {
    let numbers = card.labels.iter().map(|it| it.parse::<i64>().ok()).collect::<Option<Vec<_>>>();
    numbers.is_some_and(|all| all.into_iter().zip(0..).any(|(number, place)| number != place))
}

#[derive(Clone)]
pub struct Pictures {
    origin: Arc<Origin>,
    class_of_each: Vec<usize>,
    pub classes: Classes,
}

enum Origin {
    Memory(ImageSet),
    Files(Vec<PathBuf>),
}

impl Origin {
    fn read(&self, index: usize, image: &ImagePreprocessing) -> Result<Vec<u8>> {
        match self {
            Self::Memory(set) => Ok(image::refit(set.pixels(index), set.sample_shape(), image)),
            Self::Files(paths) => image::read(&paths[index], image),
        }
    }
}

impl Pictures {
    pub fn of_set(set: ImageSet, labels: &[&str]) -> Self {
        let (class_of_each, classes) = (
            (0..set.len()).map(|it| set.class(it)).collect(),
            Classes::numbered(set.class_count(), labels),
        );
        Self { origin: Origin::Memory(set).into(), class_of_each, classes }
    }

    pub fn in_folder(folder: &Path, listener: &mut dyn Listener) -> Result<Self> {
        let (mut paths, mut names, mut loose) = (Vec::new(), Vec::new(), Vec::new());
        for files::Entry { path, error } in files::expand(&[folder.into()]) {
            let below = path.strip_prefix(folder).ok().and_then(|it| it.parent()?.iter().next());
            match (error, below.map(|it| it.to_string_lossy().into_owned())) {
                (Some(error), None) if path == folder => return Err(error),
                (Some(error), _) => listener.warn(format!("{error}; it is left out")),
                (None, None) => loose.push(path.display().to_string()),
                (None, Some(name)) => {
                    names.push(name);
                    paths.push(path);
                }
            }
        }
        ensure!(
            !paths.is_empty(),
            "{}: its images have no classes; put those of each class in a subfolder",
            folder.display()
        );
        if !loose.is_empty() {
            listener.warn(format!(
                "these images are in no class's subfolder, and are left out: {}",
                some_of(&loose)
            ));
        }
        let classes = Classes::named(names.iter().cloned());
        let places = std::collections::HashMap::<_, _>::from_iter(classes.names.iter().zip(0..));
        let class_of_each = names.iter().map(|it| places[it]).collect();
        Ok(Self { origin: Origin::Files(paths).into(), class_of_each, classes })
    }

    pub fn count(&self) -> usize {
        self.class_of_each.len()
    }

    pub fn paths(&self) -> &[PathBuf] {
        if let Origin::Files(paths) = &*self.origin { paths } else { &[] }
    }

    pub fn set(&self) -> Option<&ImageSet> {
        if let Origin::Memory(set) = &*self.origin { Some(set) } else { None }
    }

    /// For a network that takes any size. Small images that are all alike keep theirs. The mean and
    /// deviation of files are not known yet.
    pub fn own_preprocessing(&self) -> ImagePreprocessing {
        if let Some(set) = self.set() {
            return set.preprocessing();
        }
        let probes = self.paths().iter().step_by(self.count().div_ceil(PROBES));
        let shapes = Vec::from_iter(probes.flat_map(|it| image::own_shape(it)));
        let channels = shapes.iter().map(|it| it[0]).max().unwrap_or(3);
        let is_usual = |size: &&[usize; 3]| {
            size[1].max(size[2]) <= USUAL_SIDE && shapes.iter().all(|it| it[1..] == size[1..])
        };
        let [_, height, width] = *shapes.first().filter(is_usual).unwrap_or(&[USUAL_SIDE; 3]);
        ImagePreprocessing::plain([channels, height, width], Fit::Stretch)
    }

    /// `numbers` are the model's for the classes. An image that cannot be read is left out.
    pub fn dataset(
        &self,
        image: &ImagePreprocessing,
        numbers: &[usize],
        threads: usize,
        listener: &mut dyn Listener,
    ) -> Result<Dataset> {
        let (column, indices) = match self.set().filter(|it| it.sample_shape() == image.shape()) {
            Some(set) => (Column::of(set.tensor()), Vec::from_iter(0..self.count())),
            None => {
                let fitted = Fitted::new(self, image, (threads, MAX_KEPT_BYTES), listener)?;
                let indices = fitted.indices.clone();
                (Column::Pictures(fitted), indices)
            }
        };
        let targets =
            Vec::from_iter(indices.iter().map(|&it| numbers[self.class_of_each[it]] as f32));
        let columns = vec![column, Column::of(Tensor::new(&[indices.len()], targets))];
        Ok(Dataset { columns, unit: Unit::Image, classes: numbers.iter().max().map(|it| it + 1) })
    }
}

/// Images at the size of a model, none of which stays in memory.
pub struct Fitted {
    origin: Arc<Origin>,
    image: ImagePreprocessing,
    /// Those that can be read.
    indices: Vec<usize>,
    /// The first of them, and how many.
    kept: Option<(Mutex<File>, usize)>,
    threads: usize,
    pub levels: Levels,
    pub checksum: u32,
}

impl Fitted {
    fn new(
        pictures: &Pictures,
        image: &ImagePreprocessing,
        (threads, most_bytes): (usize, usize),
        listener: &mut dyn Listener,
    ) -> Result<Self> {
        let mut it = Self {
            origin: pictures.origin.clone(),
            image: image.clone(),
            indices: Vec::new(),
            // Without one, all is decoded again.
            kept: tempfile::tempfile().ok().map(|file| (file.into(), 0)),
            threads,
            levels: Levels::new(image.shape()),
            checksum: 0,
        };
        listener.begin("Reading the images", pictures.count() as u64);
        for group in Vec::from_iter(0..pictures.count()).chunks(threads * IMAGES_PER_READER) {
            for (&index, sample) in group.iter().zip(it.decode(group.to_vec())) {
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
        let pictures = Pictures::of_set(ImageSet::new([1, 2, 2], levels, vec![0; 5]).unwrap(), &[]);
        let image = ImagePreprocessing { height: 1, width: 3, ..pictures.own_preprocessing() };
        for most_bytes in [0, 7, 15] {
            let fitted = Fitted::new(&pictures, &image, (2, most_bytes), &mut Vec::new()).unwrap();
            assert_eq!(fitted.are_all_kept(), most_bytes == 15);
            assert_eq!(
                fitted.take(&[4, 1, 2, 0]).unwrap(),
                [[200; 3], [50; 3], [100; 3], [0; 3]].concat()
            );
        }
    }

    #[test]
    fn classes_are_matched_by_name_and_else_by_number() {
        let card = |labels: &[&str]| Card {
            labels: labels.iter().map(|&it| it.into()).collect(),
            ..Card::default()
        };
        let named = |names: &[&str]| Classes::named(names.iter().map(|&it| it.into()));
        assert_eq!(named(&["dog", "cat"]).in_model(&card(&["dog", "owl", "cat"])).unwrap(), [2, 0]);
        assert_eq!(named(&["10", "9"]).in_model(&card(&[])).unwrap(), [9, 10]);
        assert_eq!(named(&["1", "0"]).in_model(&card(&["no", "yes"])).unwrap(), [0, 1]);
        assert!(named(&["cat", "eel"]).in_model(&card(&["cat", "dog"])).is_err());
        assert!(named(&["cat", "dog"]).in_model(&card(&[])).is_err());
    }
}
