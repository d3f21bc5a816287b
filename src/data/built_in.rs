//! The data sets that go by a name, and where their files come from.

use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result, anyhow};

use super::download::Wanted;
use super::{ImageSet, Listener, Part, cifar, idx_sets};

/// Names a folder on a server that has the files of every set, in place of their own homes.
const MIRROR_VARIABLE: &str = "SHREW_DATA_URL";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BuiltIn {
    Mnist,
    FashionMnist,
    Cifar10,
}

const fn idx_file(name: &'static str, sha256: &'static str) -> Wanted {
    Wanted { name, sha256, is_of_content: true }
}

const FASHION_FILES: [Wanted; 4] = [
    idx_file(
        "train-images-idx3-ubyte.gz",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    idx_file(
        "train-labels-idx1-ubyte.gz",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    idx_file(
        "t10k-images-idx3-ubyte.gz",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    idx_file(
        "t10k-labels-idx1-ubyte.gz",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
];
const CIFAR_FILE: Wanted = Wanted {
    name: cifar::ARCHIVE,
    sha256: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    is_of_content: false,
};

impl fmt::Display for BuiltIn {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Mnist => "mnist",
            Self::FashionMnist => "fashion-mnist",
            Self::Cifar10 => "cifar10",
        })
    }
}

impl BuiltIn {
    pub const ALL: [Self; 3] = [Self::Mnist, Self::FashionMnist, Self::Cifar10];

    /// In any case, with or without its dash. A file has the first claim to its name.
    pub fn find(path: &Path) -> Option<Self> {
        let name = path.to_str().filter(|_| !path.is_file())?;
        let plain = |name: &str| name.to_lowercase().replace(['-', '_'], "");
        Self::ALL.into_iter().find(|it| plain(&it.to_string()) == plain(name))
    }

    /// Empty if its classes go by their numbers.
    pub fn labels(self) -> &'static [&'static str] {
        match self {
            Self::Mnist => &[],
            Self::FashionMnist => &[
                "T-shirt/top",
                "Trouser",
                "Pullover",
                "Dress",
                "Coat",
                "Sandal",
                "Shirt",
                "Sneaker",
                "Bag",
                "Ankle boot",
            ],
            Self::Cifar10 => &[
                "airplane",
                "automobile",
                "bird",
                "cat",
                "deer",
                "dog",
                "frog",
                "horse",
                "ship",
                "truck",
            ],
        }
    }

    fn torchvision_name(self) -> &'static str {
        if self == Self::Mnist { "MNIST" } else { "FashionMNIST" }
    }

    /// Those of its files that are in `folder`.
    pub fn files(self, folder: &Path) -> Vec<PathBuf> {
        let own = |part: Part| match self {
            Self::Cifar10 => cifar::files(part, folder),
            _ => idx_sets::file_names(part)
                .iter()
                .flat_map(|name| idx_sets::find((folder, self.torchvision_name()), name))
                .collect(),
        };
        [Part::Train, Part::Test].into_iter().flat_map(own).collect()
    }

    /// From `folder`, or else the binary or the cache. What is missing is downloaded.
    pub fn load(
        self,
        part: Part,
        folder: Option<&Path>,
        listener: &mut dyn Listener,
    ) -> Result<ImageSet> {
        let folder = match folder {
            None if self == Self::Mnist => return idx_sets::load_embedded(part),
            None => crate::runtime::cache_folder()
                .context("there is no cache folder; name one with --data-dir")?
                .join(self.to_string()),
            Some(folder) => folder.into(),
        };
        let place = (&*folder, self.torchvision_name());
        let (home, missing) = match self {
            Self::Mnist => ("", Vec::new()),
            Self::FashionMnist => {
                let is_missing = |it: &Wanted| {
                    let name = it.name.trim_end_matches(".gz");
                    idx_sets::file_names(part).contains(&name)
                        && idx_sets::find(place, name).is_err()
                };
                (
                    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
                    FASHION_FILES.into_iter().filter(is_missing).collect(),
                )
            }
            Self::Cifar10 => (
                "https://www.cs.toronto.edu/~kriz",
                Vec::from_iter(cifar::files(part, &folder).is_empty().then_some(CIFAR_FILE)),
            ),
        };
        let url = env::var(MIRROR_VARIABLE).unwrap_or(home.into());
        for file in missing {
            listener.note(format!("Downloading {} to {}", file.name, folder.display()));
            file.fetch(&url, &folder, listener).map_err(|cause| {
                let all = if self == Self::Cifar10 { &[CIFAR_FILE][..] } else { &FASHION_FILES };
                let names = Vec::from_iter(all.iter().map(|it| it.name)).join(", ");
                anyhow!(
                    "{cause:#}\nPut {names} in {}, or name another folder with --data-dir",
                    folder.display()
                )
            })?;
        }
        if self == Self::Cifar10 {
            cifar::load(part, &folder)
        } else {
            idx_sets::load_folder(part, place)
        }
    }
}
