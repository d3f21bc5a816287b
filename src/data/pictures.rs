//! Images with classes: a folder with a subfolder for each class, or a set that is in memory.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::fitted::{Fitted, Origin};
use super::{Classes, Column, Dataset, ImageSet, Listener, Unit, files, image};
use crate::formats::wording::some_of;
use crate::model::{Fit, ImagePreprocessing};
use crate::runtime::tensor::Tensor;

/// Images are kept as they were fitted, in a temporary file of up to this size. The rest are decoded
/// again for each epoch.
const MAX_KEPT_BYTES: usize = 2 << 30;
/// The side that photos are brought to, for a network that takes any.
const USUAL_SIDE: usize = 64;
const PROBES: usize = 16;

#[derive(Clone)]
pub struct Pictures {
    origin: Arc<Origin>,
    class_of_each: Vec<usize>,
    pub classes: Classes,
}

/// Each of `files` has its class's number, or none, which becomes -1. It takes the first that can be
/// read, up to `most`.
pub fn loose_images(
    files: Vec<(PathBuf, Option<usize>)>,
    most: usize,
    image: &ImagePreprocessing,
    threads: usize,
    listener: &mut dyn Listener,
) -> Result<Dataset> {
    let (paths, classes): (Vec<_>, Vec<_>) = files.into_iter().unzip();
    let fitted =
        Fitted::new(Origin::Files(paths).into(), most, image, (threads, MAX_KEPT_BYTES), listener)?;
    let targets =
        Vec::from_iter(fitted.indices.iter().map(|&it| classes[it].map_or(-1.0, |it| it as f32)));
    let columns =
        vec![Column::Pictures(fitted), Column::of(Tensor::new(&[targets.len()], targets))];
    Ok(Dataset {
        columns,
        unit: Unit::Image,
        classes: classes.iter().flatten().max().map(|it| it + 1),
    })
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
            match (error, files::class_of(&path, folder)) {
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
        let places = HashMap::<_, _>::from_iter(classes.names.iter().zip(0..));
        let class_of_each = names.iter().map(|it| places[it]).collect();
        Ok(Self { origin: Origin::Files(paths).into(), class_of_each, classes })
    }

    pub fn count(&self) -> usize {
        self.class_of_each.len()
    }

    fn paths(&self) -> &[PathBuf] {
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
                let fitted = Fitted::new(
                    self.origin.clone(),
                    usize::MAX,
                    image,
                    (threads, MAX_KEPT_BYTES),
                    listener,
                )?;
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
