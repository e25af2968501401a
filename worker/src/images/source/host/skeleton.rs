//! The one layer of `host`: the folders of a bare system, and an `/etc` that holds no secret.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tar::EntryType;

const FOLDERS: [(&str, u32); 21] = [
    ("/dev", 0o755),
    ("/etc/profile.d", 0o755),
    ("/etc/skel", 0o755),
    ("/home", 0o755),
    ("/media", 0o755),
    ("/mnt", 0o755),
    ("/opt", 0o755),
    ("/proc", 0o755),
    ("/root", 0o700),
    ("/run/lock", 0o1777),
    ("/srv", 0o755),
    ("/sys", 0o755),
    ("/tmp", 0o1777),
    ("/var/cache/apt/archives/partial", 0o755),
    ("/var/lib/apt/lists/partial", 0o755),
    ("/var/lib/dpkg/alternatives", 0o755),
    ("/var/lib/dpkg/info", 0o755),
    ("/var/lib/dpkg/updates", 0o755),
    ("/var/log", 0o755),
    ("/var/mail", 0o755),
    ("/var/tmp", 0o1777),
];

const PAM_PERMIT: &str = "auth sufficient pam_rootok.so\nauth required pam_deny.so\n\
                          account required pam_permit.so\npassword required pam_permit.so\n\
                          session required pam_permit.so\n";

/// The machine's own accounts, PAM stack and name services may be private, or need its daemons.
const FILES: [(&str, u32, &str); 15] = [
    (
        "/etc/passwd",
        0o644,
        "root:x:0:0:root:/root:/bin/bash\ndaemon:x:1:1:daemon:/usr/sbin:/usr/sbin/nologin\n\
         bin:x:2:2:bin:/bin:/usr/sbin/nologin\n\
         nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    ),
    (
        "/etc/group",
        0o644,
        "root:x:0:\ndaemon:x:1:\nbin:x:2:\nadm:x:4:\ntty:x:5:\nmail:x:8:\nshadow:x:42:\n\
         staff:x:50:\nusers:x:100:\nnogroup:x:65534:\n",
    ),
    (
        "/etc/shadow",
        0o600,
        "root:*:1:0:::::\ndaemon:*:1:0:::::\nbin:*:1:0:::::\nnobody:*:1:0:::::\n",
    ),
    ("/etc/hostname", 0o644, "sandbox\n"),
    ("/etc/hosts", 0o644, "127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost\n"),
    ("/etc/resolv.conf", 0o644, ""),
    (
        "/etc/nsswitch.conf",
        0o644,
        "passwd: files\ngroup: files\nshadow: files\nhosts: files\nprotocols: files\n\
         services: files\n",
    ),
    ("/etc/shells", 0o644, "/bin/sh\n/bin/bash\n"),
    ("/etc/timezone", 0o644, "Etc/UTC\n"),
    (
        "/etc/profile",
        0o644,
        "for script in /etc/profile.d/*.sh; do\n  if [ -r \"$script\" ]; then . \"$script\"; fi\n\
         done\nunset script\n",
    ),
    ("/etc/pam.d/other", 0o644, PAM_PERMIT),
    (
        "/etc/login.defs",
        0o644,
        "ENV_SUPATH PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\n\
         ENV_PATH PATH=/usr/local/bin:/usr/bin:/bin\nUID_MIN 1000\nUID_MAX 60000\nGID_MIN 1000\n\
         GID_MAX 60000\nUSERGROUPS_ENAB yes\nDEFAULT_HOME yes\nUMASK 022\n",
    ),
    ("/var/lib/dpkg/status", 0o644, ""),
    ("/var/lib/dpkg/available", 0o644, ""),
    ("/var/lib/dpkg/info/format", 0o644, "1\n"),
];

const LINKS: [(&str, &str); 4] = [
    ("/etc/localtime", "/usr/share/zoneinfo/UTC"),
    ("/etc/mtab", "/proc/self/mounts"),
    ("/var/lock", "/run/lock"),
    ("/var/run", "/run"),
];

/// What programs under `/usr` need of the machine's `/etc`. A `*` matches the rest of a name.
/// Settings that often hold a password, such as pip's, npm's, git's, apt's and Maven's, stay out.
const COPIED: [&str; 25] = [
    "alternatives",
    "crypto-policies/back-ends",
    "debian_version",
    "fonts",
    "inputrc",
    "java-*",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "locale.alias",
    "magic",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "os-release",
    "perl",
    "pki/ca-trust/extracted",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "protocols",
    "python3*",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "terminfo",
];
const MAX_COPIED_FILE: u64 = 8 << 20;

#[derive(Default)]
pub struct Skeleton(BTreeMap<PathBuf, Node>);

enum Node {
    Folder(u32),
    File(u32, Vec<u8>),
    Link(PathBuf),
}

/// The parts of this machine's `/etc` that a skeleton takes.
pub fn copied() -> Vec<PathBuf> {
    let etc = Path::new("/etc");
    let entries = fs::read_dir(etc).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
    names.sort();
    let matching = |pattern: &str| match pattern.strip_suffix('*') {
        Some(start) => {
            names.iter().filter(|it| it.starts_with(start)).map(|it| etc.join(it)).collect()
        }
        None => vec![etc.join(pattern)],
    };
    COPIED.into_iter().flat_map(matching).collect()
}

impl Skeleton {
    pub fn made_up() -> Self {
        let mut this = Self::default();
        for (path, mode) in FOLDERS {
            this.add(path.into(), Node::Folder(mode));
        }
        for (path, mode, content) in FILES {
            this.add(path.into(), Node::File(mode, content.into()));
        }
        for (path, target) in LINKS {
            this.link(path, target);
        }
        this
    }

    pub fn file(&mut self, path: impl Into<PathBuf>, content: impl Into<Vec<u8>>) {
        self.add(path.into(), Node::File(0o644, content.into()));
    }

    pub fn link(&mut self, path: impl Into<PathBuf>, target: impl Into<PathBuf>) {
        self.add(path.into(), Node::Link(target.into()));
    }

    /// Makes a folder that every user can get to, even under `/root`.
    pub fn way_to(&mut self, folder: &Path) {
        self.add(folder.into(), Node::Folder(0o755));
        for above in folder.ancestors() {
            if let Some(Node::Folder(mode)) = self.0.get_mut(above) {
                *mode |= 0o055;
            }
        }
    }

    pub fn copy_from_host(&mut self) {
        copied().into_iter().for_each(|path| self.copy(path));
        // A link to it would lead nowhere, on systems that keep it outside `/usr`.
        if let Ok(release) = fs::read("/etc/os-release") {
            self.file("/etc/os-release", release);
        }
        // Programs fail where a link from `/usr` to it leads nowhere, and the real one may hold a PIN.
        self.file("/etc/ssl/openssl.cnf", "[req]\ndistinguished_name = name\n[name]\n");
    }

    /// Takes only what every user of the machine can read, and no private key even so.
    fn copy(&mut self, path: PathBuf) {
        let Ok(metadata) = path.symlink_metadata() else {
            return;
        };
        if metadata.mode() & 0o004 == 0 {
        } else if let Ok(target) = fs::read_link(&path) {
            self.link(path, target);
        } else if metadata.is_dir() {
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            self.add(path, Node::Folder(0o755));
            entries.for_each(|entry| self.copy(entry.path()));
        } else if metadata.is_file()
            && metadata.len() <= MAX_COPIED_FILE
            && let Ok(content) = fs::read(&path)
            && !String::from_utf8_lossy(&content).contains("PRIVATE KEY-----")
        {
            self.add(path, Node::File(metadata.mode() & 0o755, content));
        }
    }

    /// Adds the folders above too. Nothing is added under a link, which shows what is there already.
    fn add(&mut self, path: PathBuf, node: Node) {
        let above = || path.ancestors().skip(1).filter(|above| above.parent().is_some());
        if above().any(|above| matches!(self.0.get(above), Some(Node::Link(_) | Node::File(..)))) {
            return;
        }
        for above in above() {
            self.0.entry(above.into()).or_insert(Node::Folder(0o755));
        }
        self.0.insert(path, node);
    }

    pub fn archive(&self) -> io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, node) in &self.0 {
            let path = path.strip_prefix("/").unwrap_or(path);
            let (kind, mode, content) = match node {
                Node::Folder(mode) => (EntryType::Directory, *mode, &[][..]),
                Node::File(mode, content) => (EntryType::Regular, *mode, &content[..]),
                Node::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
            };
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_size(content.len() as u64);
            // Python checks a cached module against its source's time, and would compile it anew
            // in every sandbox.
            let is_source = path.extension().is_some_and(|extension| extension == "py");
            let source = is_source.then(|| Path::new("/").join(path).metadata().ok()).flatten();
            header.set_mtime(source.map_or(0, |source| source.mtime().unsigned_abs()));
            match node {
                Node::Link(target) => archive.append_link(&mut header, path, target)?,
                _ => archive.append_data(&mut header, path, content)?,
            }
        }
        archive.into_inner()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn keys_and_files_that_are_not_for_every_user_stay_out() {
        let folder = tempfile::tempdir().unwrap();
        for (name, mode, content) in [
            ("public.pem", 0o644, "-----BEGIN CERTIFICATE-----"),
            ("careless.pem", 0o644, "-----BEGIN EC PRIVATE KEY-----"),
            ("guarded.conf", 0o640, "password"),
        ] {
            fs::write(folder.path().join(name), content).unwrap();
            fs::set_permissions(folder.path().join(name), PermissionsExt::from_mode(mode)).unwrap();
        }
        fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
        let mut skeleton = Skeleton::default();
        skeleton.copy(folder.path().into());
        let files = skeleton.0.iter().filter(|(_, node)| matches!(node, Node::File(..)));
        assert!(files.map(|(path, _)| path).eq([&folder.path().join("public.pem")]));
    }
}
