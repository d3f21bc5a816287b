//! Sets in MNIST's four files: MNIST itself, which is inside the binary, or those in a folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::{ImageSet, Part, idx};

/// Of the images, and of the labels.
pub fn file_names(part: Part) -> [&'static str; 2] {
    match part {
        Part::Train => ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"],
        Part::Test => ["t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"],
    }
}

/// A folder, and the name of the one below it in which torchvision keeps the set.
pub type Place<'a> = (&'a Path, &'a str);

pub fn load_embedded(part: Part) -> Result<ImageSet> {
    let (images, labels): (&[u8], &[u8]) = match part {
        Part::Train => (
            include_bytes!("../../assets/mnist/train-images-idx3-ubyte.gz"),
            include_bytes!("../../assets/mnist/train-labels-idx1-ubyte.gz"),
        ),
        Part::Test => (
            include_bytes!("../../assets/mnist/t10k-images-idx3-ubyte.gz"),
            include_bytes!("../../assets/mnist/t10k-labels-idx1-ubyte.gz"),
        ),
    };
    let ([_, height, width], pixels) = idx::parse(images)?;
    let ([_], classes) = idx::parse(labels)?;
    ImageSet::new([1, height, width], pixels, classes)
}

/// Whatever the size of the images and the classes.
pub fn load_folder(part: Part, place @ (folder, _): Place) -> Result<ImageSet> {
    fs::read_dir(folder)
        .with_context(|| format!("{}: cannot open the folder", folder.display()))?;
    let [images, labels] = file_names(part).map(|name| find(place, name));
    let (images, labels) = (images?, labels?);
    let ([image_count, height, width], pixels) = read(&images)?;
    let ([label_count], classes) = read(&labels)?;
    ensure!(
        image_count == label_count,
        "{} holds {image_count} images but {} holds {label_count} labels; \
         take both from the same data set",
        images.display(),
        labels.display()
    );
    ImageSet::new([1, height, width], pixels, classes).with_context(|| images.display().to_string())
}

/// Looks for `name` in the spellings and places that mirrors, unpackers and torchvision give it.
pub(super) fn find((folder, own): Place, name: &str) -> Result<PathBuf> {
    let dotted = name.replace("-idx", ".idx");
    let spellings = [name.into(), format!("{name}.gz"), dotted.clone(), format!("{dotted}.gz")];
    [folder.into(), folder.join("raw"), folder.join(own).join("raw")]
        .iter()
        .flat_map(|place: &PathBuf| spellings.iter().map(|spelling| place.join(spelling)))
        .find(|path| path.is_file())
        .with_context(|| {
            format!(
                "{}: there is no {name} or {name}.gz; name the folder that holds the IDX files",
                folder.display()
            )
        })
}

fn read<const RANK: usize>(path: &Path) -> Result<([usize; RANK], Vec<u8>)> {
    let file = fs::read(path).with_context(|| path.display().to_string())?;
    idx::parse(&file)
        .map_err(|cause| anyhow!("{}: {cause}; replace it with a good copy", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::idx::tests::{encode, gzip};
    use crate::model::Fit;

    fn class_sizes(data: &ImageSet) -> Vec<usize> {
        let size = |class| (0..data.len()).filter(|&index| data.class(index) == class).count();
        (0..data.class_count()).map(size).collect()
    }

    fn first_classes(data: &ImageSet) -> [usize; 10] {
        std::array::from_fn(|index| data.class(index))
    }

    #[test]
    fn the_training_part_matches_the_published_figures() {
        let data = load_embedded(Part::Train).unwrap();
        assert_eq!(data.sample_shape(), [1, 28, 28]);
        let sizes = [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949];
        assert_eq!(class_sizes(&data), sizes);
        assert_eq!(first_classes(&data), [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]);
        let preprocessing = data.preprocessing();
        assert_eq!((preprocessing.mean, preprocessing.std), (vec![0.1307], vec![0.3081]));
        assert_eq!(preprocessing.fit, Fit::Glyph);
    }

    #[test]
    fn the_test_part_matches_the_published_figures() {
        let data = load_embedded(Part::Test).unwrap();
        assert_eq!(class_sizes(&data), [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]);
        assert_eq!(first_classes(&data), [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]);
    }

    #[test]
    fn a_folder_may_use_any_spelling_size_and_compression() {
        let folder = tempfile::tempdir().unwrap();
        let raw = folder.path().join("MNIST/raw");
        fs::create_dir_all(&raw).unwrap();
        let pixels: Vec<u8> = (0..12).collect();
        fs::write(raw.join("t10k-images.idx3-ubyte"), gzip(&encode(&[2, 2, 3], &pixels))).unwrap();
        fs::write(raw.join("t10k-labels-idx1-ubyte.gz"), encode(&[2], &[25, 0])).unwrap();
        let expected = ImageSet::new([1, 2, 3], pixels, vec![25, 0]).unwrap();
        assert_eq!(load_folder(Part::Test, (folder.path(), "MNIST")).unwrap(), expected);
    }

    #[test]
    fn errors_name_the_file_and_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, file: Vec<u8>| fs::write(folder.path().join(name), file).unwrap();
        let fails_with = |text| {
            let message =
                load_folder(Part::Train, (folder.path(), "MNIST")).unwrap_err().to_string();
            assert!(message.contains(text), "{message:?} does not say {text:?}");
        };
        fails_with("there is no train-images-idx3-ubyte");
        write("train-images-idx3-ubyte", encode(&[3], &[0; 3]));
        write("train-labels-idx1-ubyte", encode(&[3], &[0; 3]));
        fails_with("train-images-idx3-ubyte: it holds labels, not images");
        write("train-images-idx3-ubyte", encode(&[2, 1, 1], &[0; 2]));
        fails_with("train-labels-idx1-ubyte holds 3 labels");
    }
}
