use anyhow::bail;
use tempfile::TempDir;

use super::*;

/// A fresh folder, and the path of `net.bin` in it.
fn folder_with(content: Option<&str>) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.bin");
    if let Some(content) = content {
        fs::write(&path, content).unwrap();
    }
    (folder, path)
}

/// Each file as `name=content`, sorted.
fn listing(folder: &TempDir) -> Vec<String> {
    let describe = |entry: fs::DirEntry| {
        format!("{}={}", entry.file_name().display(), fs::read_to_string(entry.path()).unwrap())
    };
    let mut files: Vec<_> = fs::read_dir(folder).unwrap().flatten().map(describe).collect();
    files.sort();
    files
}

fn save(destination: Result<Destination>, content: &str) -> Option<PathBuf> {
    destination.unwrap().write(|out| Ok(out.write_all(content.as_bytes())?)).unwrap().older_copy
}

fn refusal(path: &Path, overwrite: Overwrite, inputs: &[&Path]) -> String {
    format!("{:#}", Destination::named(path, overwrite, inputs).unwrap_err())
}

#[test]
fn an_existing_file_needs_force() {
    let (folder, path) = folder_with(Some("old"));
    assert!(refusal(&path, Overwrite::Refuse, &[]).contains("--force"));
    assert_eq!(save(Destination::named(&path, Overwrite::Allow, &[]), "new"), None);
    assert_eq!(listing(&folder), ["net.bin=new"]);
}

#[test]
fn a_path_that_cannot_be_a_file_is_refused_before_the_work() {
    let (folder, _) = folder_with(Some("old"));
    for (name, expected) in [
        (".", "names a folder"),
        ("new/", "names a folder"),
        ("missing/net.bin", "there is no folder"),
        ("net.bin/net.bin", "there is no folder"),
        #[cfg(unix)]
        (&"n".repeat(300), "too long"),
    ] {
        let error = refusal(&folder.path().join(name), Overwrite::Allow, &[]);
        assert!(error.contains(expected) && !error.contains(" -o"), "{expected}: {error}");
    }
}

#[test]
fn a_failed_write_leaves_the_folder_as_it_was() {
    let (folder, path) = folder_with(Some("old"));
    let failed = Destination::default_name(&path, &[]).unwrap().write(|out| {
        out.write_all(&[0; 100_000])?;
        bail!("out of luck")
    });
    assert!(format!("{:#}", failed.unwrap_err()).ends_with("net.bin: out of luck"));
    assert_eq!(listing(&folder), ["net.bin=old"]);
}

#[test]
fn a_default_name_keeps_each_different_older_file() {
    let (folder, path) = folder_with(None);
    let run = |content| save(Destination::default_name(&path, &[]), content);
    assert_eq!(run("a"), None);
    assert_eq!(run("a"), None);
    assert_eq!(run("b"), Some(folder.path().join("net.1.bin")));
    assert_eq!(run("c"), Some(folder.path().join("net.2.bin")));
    assert_eq!(listing(&folder), ["net.1.bin=a", "net.2.bin=b", "net.bin=c"]);
}

#[test]
fn a_default_name_steps_around_an_input() {
    let (folder, path) = folder_with(Some("input"));
    save(Destination::default_name(&path, &[&path]), "output");
    assert_eq!(listing(&folder), ["net.bin=input", "net.new.bin=output"]);
}

#[test]
fn a_file_that_appears_during_the_work_is_kept() {
    let (folder, path) = folder_with(None);
    let destination = Destination::named(&path, Overwrite::Refuse, &[]);
    fs::write(&path, "theirs").unwrap();
    save(destination, "ours");
    assert_eq!(listing(&folder), ["net.1.bin=theirs", "net.bin=ours"]);
}

#[test]
fn the_file_has_ordinary_permissions() {
    let (folder, ordinary) = folder_with(Some(""));
    let path = folder.path().join("out");
    save(Destination::default_name(&path, &[]), "");
    assert_eq!(path.metadata().unwrap().permissions(), ordinary.metadata().unwrap().permissions());
}

#[cfg(unix)]
#[test]
fn no_link_hides_an_input() {
    let (folder, input) = folder_with(Some("input"));
    let (soft, hard) = (folder.path().join("soft"), folder.path().join("hard"));
    std::os::unix::fs::symlink(&input, &soft).unwrap();
    fs::hard_link(&input, &hard).unwrap();
    for (output, input) in [(&input, &input), (&soft, &input), (&input, &soft), (&hard, &input)] {
        assert!(refusal(output, Overwrite::Allow, &[input]).contains("also an input"));
    }
}

#[cfg(unix)]
#[test]
fn a_named_pipe_needs_no_force_and_is_not_replaced() {
    let (_folder, pipe) = folder_with(None);
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let destination = Destination::named(&pipe, Overwrite::Refuse, &[]);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| fs::read_to_string(&pipe).unwrap());
        save(destination, "through");
        assert_eq!(reader.join().unwrap(), "through");
    });
    assert!(!pipe.is_file());
}

#[cfg(unix)]
#[test]
fn links_stay_and_their_target_is_written() {
    use std::os::unix::fs::symlink;
    for content in [Some("old"), None] {
        let (folder, path) = folder_with(content);
        let [near, far, circle] = ["near", "far", "circle"].map(|name| folder.path().join(name));
        symlink("net.bin", &near).unwrap();
        symlink("near", &far).unwrap();
        let named = |path| Destination::named(path, Overwrite::Allow, &[]);
        assert!(named(&far).unwrap().is_same_as(&named(&path).unwrap()));
        save(named(&far), "new");
        assert_eq!(listing(&folder), ["far=new", "near=new", "net.bin=new"]);
        assert!(near.is_symlink() && far.is_symlink());
        symlink("circle", &circle).unwrap();
        assert!(refusal(&circle, Overwrite::Allow, &[]).contains("symbolic links"));
    }
}

#[cfg(unix)]
#[test]
fn a_private_file_stays_private() {
    use std::os::unix::fs::PermissionsExt;
    let (_folder, path) = folder_with(Some("old"));
    fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    save(Destination::named(&path, Overwrite::Allow, &[]), "forced");
    save(Destination::default_name(&path, &[]), "by default");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[cfg(unix)]
#[test]
fn an_open_descriptor_is_written_into() {
    let (folder, path) = folder_with(Some("log, "));
    let log = File::options().append(true).open(path).unwrap();
    let name = format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&log));
    save(Destination::named(name.as_ref(), Overwrite::Refuse, &[]), "more");
    assert_eq!(listing(&folder), ["net.bin=log, more"]);
}
