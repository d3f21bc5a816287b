//! Fetches a file, and keeps it only if it is the right one.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use super::Listener;

const ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 2 } else { 30 });
/// Well above any set that shrew knows, packed or not.
const MAX_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct Wanted {
    pub name: &'static str,
    pub sha256: &'static str,
    /// The checksum is of what the file unpacks to, since mirrors pack it differently.
    pub is_of_content: bool,
}

impl Wanted {
    /// From the folder at `url`, into `folder`.
    pub fn fetch(self, url: &str, folder: &Path, listener: &mut dyn Listener) -> Result<()> {
        let url = format!("{}/{}", url.trim_end_matches('/'), self.name);
        std::fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let settings = ureq::Agent::config_builder().tls_config(tls.build());
        let agent = settings
            .timeout_connect(Some(PATIENCE))
            .timeout_per_read(Some(PATIENCE))
            .build()
            .new_agent();
        let mut outcome = self.attempt(&agent, &url, folder, listener);
        for failures in 1..ATTEMPTS {
            let Err(cause) = &outcome else { break };
            listener.note(format!("{url}: {cause:#}; trying again"));
            thread::sleep(FIRST_PAUSE * failures);
            outcome = self.attempt(&agent, &url, folder, listener);
        }
        outcome.with_context(|| format!("cannot download {url}"))
    }

    fn attempt(
        self,
        agent: &ureq::Agent,
        url: &str,
        folder: &Path,
        listener: &mut dyn Listener,
    ) -> Result<()> {
        let body = agent.get(url).call()?.into_body();
        listener.begin(&format!("Downloading {}", self.name), body.content_length().unwrap_or(0));
        // It has no name until it is checked, so that no interrupt can leave a part of it behind.
        let (mut file, mut body) =
            (tempfile::tempfile_in(folder)?, body.into_reader().take(MAX_BYTES));
        pass(&mut body, |bytes| {
            listener.advance(bytes.len());
            file.write_all(bytes)
        })?;
        file.rewind()?;
        let mut hasher = Sha256::new();
        let content: Box<dyn Read> =
            if self.is_of_content { Box::new(GzDecoder::new(&file)) } else { Box::new(&file) };
        let read = pass(&mut content.take(MAX_BYTES), |bytes| {
            hasher.update(bytes);
            Ok(())
        });
        let found = String::from_iter(hasher.finalize().iter().map(|byte| format!("{byte:02x}")));
        ensure!(
            read.is_ok() && found == self.sha256,
            "its checksum is wrong, so it is damaged or another file"
        );
        // With a plain file's permissions, since others may share the folder.
        let mut named = tempfile::Builder::new().make_in(folder, |it| File::create_new(it))?;
        file.rewind()
            .and_then(|()| io::copy(&mut file, &mut named))
            .and_then(|_| named.as_file().sync_all())?;
        named.persist(folder.join(self.name))?;
        Ok(())
    }
}

fn pass(from: &mut impl Read, mut to: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to(&buffer[..count])?,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    use super::*;
    use crate::data::idx::tests::gzip;

    /// With the checksum of "abc" that FIPS 180 gives.
    const ABC: Wanted = Wanted {
        name: "abc.gz",
        sha256: "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
        is_of_content: true,
    };

    /// Each answer is a status, the length that it claims, and a body. After an empty body the server
    /// falls silent. Returns the files that stay.
    fn fetch(wanted: Wanted, answers: Vec<(u16, usize, Vec<u8>)>) -> (Result<()>, Vec<Vec<u8>>) {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, folder) =
            (format!("http://{}/", server.local_addr().unwrap()), tempfile::tempdir().unwrap());
        thread::spawn(move || {
            let mut silent = Vec::new();
            for ((status, length, body), stream) in answers.into_iter().zip(server.incoming()) {
                let mut stream = stream.unwrap();
                BufReader::new(&stream).lines().find(|it| it.as_ref().unwrap().is_empty());
                write!(
                    stream,
                    "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n"
                )
                .unwrap();
                stream.write_all(&body).unwrap();
                silent.extend(body.is_empty().then_some(stream));
            }
        });
        let outcome = wanted.fetch(&url, folder.path(), &mut Vec::new());
        let files = std::fs::read_dir(folder.path())
            .unwrap()
            .map(|it| std::fs::read(it.unwrap().path()).unwrap());
        (outcome, files.collect())
    }

    #[test]
    fn a_refusal_and_a_cut_are_tried_again() {
        let good = gzip(b"abc");
        let (outcome, files) = fetch(
            ABC,
            vec![
                (503, 0, vec![]),
                (200, good.len(), good[..9].into()),
                (200, good.len(), good.clone()),
            ],
        );
        assert!(outcome.is_ok() && files == [good]);
        let plain = Wanted { is_of_content: false, ..ABC };
        assert_eq!(fetch(plain, vec![(200, 3, b"abc".into())]).1, [b"abc"]);
    }

    #[test]
    fn a_stall_is_tried_again() {
        let plain = Wanted { is_of_content: false, ..ABC };
        assert_eq!(fetch(plain, vec![(200, 3, vec![]), (200, 3, b"abc".into())]).1, [b"abc"]);
    }

    #[test]
    fn a_wrong_file_is_never_kept() {
        let answers = [gzip(b"abd"), b"<html>".into(), gzip(b"ab")].map(|it| (200, it.len(), it));
        let (outcome, files) = fetch(ABC, answers.into());
        assert!(format!("{:#}", outcome.unwrap_err()).contains("checksum") && files.is_empty());
    }
}
