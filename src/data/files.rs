//! Turns the folders and lists that a user names into paths and labels.

use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow, ensure};
use walkdir::WalkDir;

use super::{image, text_file};
use crate::formats::extension_of;

/// One input: a path to read, unless it is already known to be bad.
#[derive(Debug)]
pub struct Entry {
    pub path: PathBuf,
    /// Why there is nothing to read. The message names the path.
    pub error: Option<Error>,
}

impl Entry {
    fn good(path: PathBuf) -> Self {
        Self { path, error: None }
    }

    fn bad(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self { path: path.into(), error: Some(anyhow!("{}: {cause}", path.display())) }
    }
}

/// Replaces each folder with the images below it, sorted. Other paths pass through unchecked.
pub fn expand(paths: &[PathBuf]) -> Vec<Entry> {
    let entries = |path: &PathBuf| match path.is_dir() {
        true => images_below(path),
        false => vec![Entry::good(path.clone())],
    };
    paths.iter().flat_map(entries).collect()
}

/// The subfolder of `folder` that `path` is below, if any.
pub fn class_of(path: &Path, folder: &Path) -> Option<String> {
    Some(path.strip_prefix(folder).ok()?.parent()?.iter().next()?.to_string_lossy().into())
}

/// Photos that cannot be decoded are listed too, so that nobody takes them to have been read.
fn is_picture(path: &Path) -> bool {
    image::has_extension(path) || ["heic", "heif", "avif", "jxl"].contains(&&*extension_of(path))
}

fn images_below(folder: &Path) -> Vec<Entry> {
    let is_hidden = |path: &Path| {
        let name = path.file_name().unwrap_or_default();
        path != folder && name.as_encoded_bytes().starts_with(b".")
    };
    let walk = WalkDir::new(folder).follow_links(true).into_iter();
    let mut entries = Vec::new();
    for found in walk.filter_entry(|found| !is_hidden(found.path())) {
        match found {
            Ok(found) if found.file_type().is_file() && is_picture(found.path()) => {
                entries.push(Entry::good(found.into_path()));
            }
            Ok(_) => {}
            Err(error) => {
                let path = error.path().unwrap_or(folder);
                let is_wanted = !is_hidden(path) && (path.is_dir() || image::has_extension(path));
                // A link loop has no I/O error, and leads only to files that are listed anyway.
                if let Some(cause) = error.io_error().filter(|_| is_wanted) {
                    entries.push(Entry::bad(path, cause));
                }
            }
        }
    }
    if entries.is_empty() {
        entries.push(Entry::bad(folder, format!("the folder holds no {} files", image::FORMATS)));
    }
    entries.sort_by(|a, b| a.path.cmp(&b.path));
    entries
}

/// The paths in a list with one on each line. Spaces are part of a name.
pub fn parse_list(bytes: &[u8]) -> Result<Vec<PathBuf>> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    // A Unix file name can be any bytes, and `find` prints them as they are.
    let bytes = if malformed && cfg!(unix) { bytes } else { text.as_bytes() };
    ensure!(!bytes.contains(&0), "it is not a text file; write one name on each line, in UTF-8");
    let lines = bytes.split(|byte| b"\r\n".contains(byte));
    Ok(lines.filter(|line| !line.trim_ascii().is_empty()).map(path_from_bytes).collect())
}

/// The class names in a file with one on each line, less the spaces around them.
pub fn parse_labels(bytes: &[u8]) -> Result<Vec<String>> {
    let text = text_file::decode(bytes)?;
    let labels = Vec::from_iter(
        text.lines().map(str::trim_ascii).filter(|it| !it.is_empty()).map(String::from),
    );
    ensure!(!labels.is_empty(), "it holds no labels; write one on each line");
    Ok(labels)
}

fn path_from_bytes(bytes: &[u8]) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).into();
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;
    use crate::runtime::seeded_cases;

    fn folder_of(files: &[&str]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for path in files.iter().map(|name| folder.path().join(name)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        folder
    }

    /// Each entry's path below `root`, with a `!` if it has an error.
    fn listing(root: &Path, names: &[&str]) -> Vec<String> {
        let paths: Vec<PathBuf> = names.iter().map(|name| root.join(name)).collect();
        let show = |Entry { path, error }| {
            let name = path.strip_prefix(root).unwrap().to_string_lossy().replace('\\', "/");
            name + if error.is_some() { "!" } else { "" }
        };
        expand(&paths).into_iter().map(show).collect()
    }

    #[test]
    fn folders_give_their_visible_images_in_order() {
        let root = folder_of(&["c.HEIC", "b/x.PNG", "a.tif", "notes.txt", "._a.png", ".git/y.png"]);
        assert_eq!(listing(root.path(), &[""]), ["a.tif", "b/x.PNG", "c.HEIC"]);
        assert_eq!(listing(root.path(), &["notes.txt", ".git"]), ["notes.txt", ".git/y.png"]);
    }

    #[test]
    fn a_folder_without_images_does_not_stop_the_rest() {
        let root = folder_of(&["texts/a.txt", "b.png"]);
        assert_eq!(listing(root.path(), &["texts", "b.png"]), ["texts!", "b.png"]);
    }

    #[test]
    #[cfg(unix)]
    fn links_are_followed_and_loops_end() {
        let root = folder_of(&["in/a.png", "out/b.png"]);
        for (link, to) in [("loop", "."), ("more", "../out"), ("lost.png", "no"), ("lost", "no")] {
            std::os::unix::fs::symlink(to, root.path().join("in").join(link)).unwrap();
        }
        assert_eq!(listing(root.path(), &["in"]), ["in/a.png", "in/lost.png!", "in/more/b.png"]);
    }

    #[test]
    #[cfg(unix)]
    fn a_listed_name_need_not_be_utf8() {
        let paths = parse_list(b"caf\xe9.png\n").unwrap();
        assert_eq!(paths[0].as_os_str().as_encoded_bytes(), b"caf\xe9.png");
    }

    #[test]
    fn what_is_not_a_list_is_refused() {
        assert!(parse_list(b"a.png\0b.png\0").is_err());
        assert!(parse_labels(b"caf\xe9").is_err());
        assert!(parse_labels(b"\r\n \n").is_err());
    }

    proptest! {
        #![proptest_config(seeded_cases(64))]

        #[test]
        fn every_way_of_saving_a_list_reads_the_same(
            names in prop::collection::vec("[a-zé猫]{1,3}( [a-z]{1,3})?", 1..5),
            newline in "\n|\r\n|\r\n \r\n",
            final_newline: bool,
        ) {
            let text = names.join(&newline) + if final_newline { &newline } else { "" };
            let marked = format!("\u{feff}{text}");
            let little_endian = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big_endian = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            let paths: Vec<PathBuf> = names.iter().map(PathBuf::from).collect();
            for file in [text.into_bytes(), marked.into_bytes(), little_endian, big_endian] {
                prop_assert_eq!(&parse_labels(&file).unwrap(), &names);
                prop_assert_eq!(&parse_list(&file).unwrap(), &paths);
            }
        }
    }
}
