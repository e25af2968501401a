//! The kernel that machines boot. It is kept in the state folder, and never installed on the host.

mod compression;
mod modules;
mod source;

use std::fs::{self, DirBuilder, File};
use std::io::{BufWriter, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rollfarm_guest::vm::{MODULES, PROGRAM};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use self::source::Source;
use super::{folder, vm};

/// Names the kernel in use. Each is a folder beside it, named by its digest, so that one which a
/// running worker has loaded does not change under it.
const CURRENT: &str = "current.json";
/// As it was given, and uncompressed.
const IMAGE: &str = "image";
const ELF: &str = "elf";
const ELF_MAGIC: &[u8] = b"\x7fELF";

#[derive(Serialize, Deserialize)]
pub struct Kernel {
    pub release: String,
    pub(super) digest: String,
    /// In the order in which they are loaded.
    modules: Vec<String>,
    #[serde(skip)]
    dir: PathBuf,
}

fn kernels(state_dir: &Path) -> PathBuf {
    folder(state_dir).join("kernels")
}

impl Kernel {
    /// Makes a kernel the one that workers with this state folder start with. Blocks.
    pub fn prepare(state_dir: &Path, source: &Source) -> anyhow::Result<Self> {
        let kernels = kernels(state_dir);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&kernels);
        made.with_context(|| format!("cannot make {}; see worker.state_dir", kernels.display()))?;
        let workshop = tempfile::Builder::new().prefix("draft-").tempdir_in(&kernels)?;
        let (image, modules) = source.find(workshop.path())?;

        let given = fs::read(&image).with_context(|| format!("cannot read {}", image.display()))?;
        let elf =
            uncompressed(&given).with_context(|| format!("cannot use {}", image.display()))?;
        let release = release(&elf).context("the kernel does not say which release it is")?;
        let modules = modules::gather(&modules.of(&release)?, &release)?;
        let names = modules.iter().map(|(name, _)| name.clone()).collect();
        let files = [vec![(IMAGE.into(), given), (ELF.into(), elf)], modules].concat();

        let (draft, mut digest) = (workshop.path().join("kernel"), Sha256::new());
        fs::create_dir(&draft)?;
        for (name, content) in &files {
            digest.update(content);
            let mut file = vm::create(&draft.join(name), 0)?;
            file.write_all(content).and(file.sync_all())?;
        }
        let digest = hex::encode(digest.finalize());
        let kernel = Self { dir: kernels.join(&digest), release, digest, modules: names };
        if !kernel.dir.exists() {
            fs::rename(draft, &kernel.dir)?;
        }
        let mut current = File::create(workshop.path().join(CURRENT))?;
        current.write_all(&serde_json::to_vec(&kernel)?).and(current.sync_all())?;
        fs::rename(workshop.path().join(CURRENT), kernels.join(CURRENT))?;
        Ok(kernel)
    }

    pub(super) fn load(state_dir: &Path) -> anyhow::Result<Self> {
        let kernels = kernels(state_dir);
        let current = match fs::read(kernels.join(CURRENT)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("{} holds no guest kernel; run `rollfarm kernel`", state_dir.display())
            }
            current => current?,
        };
        let kernel = serde_json::from_slice(&current);
        let kernel: Self = kernel.context("the guest kernel is damaged; run `rollfarm kernel`")?;
        Ok(Self { dir: kernels.join(&kernel.digest), ..kernel })
    }

    pub(super) fn image(&self, uncompressed: bool) -> PathBuf {
        self.dir.join(if uncompressed { ELF } else { IMAGE })
    }

    /// The first file system, as a `newc` cpio archive: the guest and the modules.
    pub(super) fn write_initrd(&self, file: File) -> anyhow::Result<()> {
        let mut out = BufWriter::new(file);
        let mut add = |path: &str, mode: u32, content: &[u8]| {
            let name = format!("{}\0", path.trim_start_matches('/'));
            let (size, name_size) = (content.len() as u32, name.len() as u32);
            let fields = [0, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name_size, 0];
            let header = format!("070701{}{name}", fields.map(|n| format!("{n:08x}")).concat());
            [header.as_bytes(), content].into_iter().try_for_each(|part| {
                out.write_all(part)?;
                out.write_all(&[0; 3][..part.len().next_multiple_of(4) - part.len()])
            })
        };
        add(PROGRAM, libc::S_IFREG | 0o755, crate::GUEST)?;
        add(MODULES, libc::S_IFDIR | 0o755, b"")?;
        for (index, name) in self.modules.iter().enumerate() {
            let content = fs::read(self.dir.join(name))?;
            add(&format!("{MODULES}/{index:03}-{name}"), libc::S_IFREG | 0o644, &content)?;
        }
        add("TRAILER!!!", 0, b"")?;
        Ok(out.flush()?)
    }
}

/// The ELF file that a bzImage holds. Linux's boot protocol says where the header has its place.
fn uncompressed(image: &[u8]) -> anyhow::Result<Vec<u8>> {
    if image.starts_with(ELF_MAGIC) {
        return Ok(image.into());
    }
    let payload = || {
        let number =
            |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
        image.get(0x202..)?.strip_prefix(b"HdrS")?;
        let start = (usize::from(image[0x1f1]) + 1) * 512 + number(0x248)?;
        image.get(start..start + number(0x24c)?)
    };
    let payload = payload().context("it is neither a vmlinuz nor a vmlinux for x86-64")?;
    let elf = compression::expand(payload)?;
    ensure!(elf.starts_with(ELF_MAGIC), "it is not compressed with gzip, LZ4, xz or zstd");
    Ok(elf)
}

fn release(elf: &[u8]) -> Option<String> {
    let mut banners =
        elf.split(|byte| *byte == 0).filter_map(|s| s.strip_prefix(b"Linux version "));
    let banner = banners.find(|banner| banner.first().is_some_and(u8::is_ascii_digit))?;
    Some(String::from_utf8_lossy(banner).split(' ').next()?.into())
}
