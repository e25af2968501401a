//! Finds the modules that a machine needs, and those that they need.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::compression;

const NEEDED: [&str; 8] = [
    "virtio_mmio",
    "virtio_console",
    "vmw_vsock_virtio_transport",
    DISK_DRIVER,
    "erofs",
    "ext4",
    "fuse",
    "overlay",
];
const DISK_DRIVER: &str = "virtio_blk";

/// Each module's file name and content, after those that it depends on.
pub fn gather(folder: &Path, release: &str) -> anyhow::Result<Vec<(String, Vec<u8>)>> {
    let mut files = HashMap::new();
    index(folder, &mut files).with_context(|| format!("cannot read {}", folder.display()))?;
    let built_in = fs::read_to_string(folder.join("modules.builtin")).unwrap_or_default();
    let seen: HashSet<_> = built_in.lines().filter_map(|line| name(Path::new(line))).collect();
    ensure!(
        !seen.contains(DISK_DRIVER),
        "this kernel has {DISK_DRIVER} built in, and a template must not see its disks at boot; \
         build it with CONFIG_VIRTIO_BLK=m"
    );
    let mut gathering = Gathering { files, seen, release, found: Vec::new() };
    for module in NEEDED {
        let failed = || format!("cannot take {module} from {}", folder.display());
        gathering.add(module).with_context(failed)?;
    }
    Ok(gathering.found)
}

struct Gathering<'a> {
    files: HashMap<String, PathBuf>,
    seen: HashSet<String>,
    release: &'a str,
    found: Vec<(String, Vec<u8>)>,
}

impl Gathering<'_> {
    fn add(&mut self, module: &str) -> anyhow::Result<()> {
        let module = module.replace('-', "_");
        if !self.seen.insert(module.clone()) {
            return Ok(());
        }
        let missing = || format!("{module} is neither there nor built in");
        let content =
            compression::expand(&fs::read(self.files.get(&module).with_context(missing)?)?)?;
        let made_for = field(&content, "vermagic=");
        let made_for = made_for.split(' ').next().unwrap_or_default();
        ensure!(
            made_for == self.release,
            "{module} is for Linux {made_for:?}, not {}",
            self.release
        );
        for needed in field(&content, "depends=").split(',').filter(|name| !name.is_empty()) {
            self.add(needed)?;
        }
        self.found.push((format!("{module}.ko"), content));
        Ok(())
    }
}

/// A module says what it is in strings of the form `key=value`.
fn field(module: &[u8], key: &str) -> String {
    let value = module.split(|byte| *byte == 0).find_map(|text| text.strip_prefix(key.as_bytes()));
    String::from_utf8_lossy(value.unwrap_or_default()).into()
}

fn name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

fn index(folder: &Path, files: &mut HashMap<String, PathBuf>) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index(&entry.path(), files)?;
        } else if let Some(name) = name(&entry.path()) {
            files.insert(name, entry.path());
        }
    }
    Ok(())
}
