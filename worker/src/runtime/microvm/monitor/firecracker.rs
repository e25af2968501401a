//! Firecracker, under its own jailer where there is one, commanded over its HTTP API.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::future::BoxFuture;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};

use super::{COMMAND_SOCKET, KERNEL_OPTIONS, Launch, Monitor, PORT_SOCKETS, Remote, file};
use crate::runtime::microvm::jail::{self, Sentence, text};
use crate::runtime::microvm::program::Program;

/// The first that can track changes to a machine that it has loaded, by the name used here.
const OLDEST: (u32, u32) = (1, 13);
/// Each machine has a folder of its own, so all can have the same name.
const NAME: &str = "vm";
const RETRY: Duration = Duration::from_millis(1);
const MAX_RESPONSE: usize = 64 << 10;

pub struct Firecracker {
    program: Program,
    jailer: Option<PathBuf>,
}

impl Firecracker {
    pub async fn open(path: PathBuf) -> anyhow::Result<Self> {
        let program = Program::examine(path).await?;
        ensure!(
            program.release().is_some_and(|release| release >= OLDEST),
            "it says {:?}, and Firecracker 1.13 or later is needed",
            program.version
        );
        // A release has `firecracker-v1.2.3-x86_64` and `jailer-v1.2.3-x86_64`.
        let name = program.path.file_name().unwrap_or_default().to_string_lossy();
        let jailer = program.path.with_file_name(name.replacen("firecracker", "jailer", 1));
        let usable = jail::is_root() && jailer != program.path && jailer.is_file();
        Ok(Self { jailer: usable.then_some(jailer), program })
    }
}

impl Monitor for Firecracker {
    fn program(&self) -> &Program {
        &self.program
    }

    fn describe(&self) -> String {
        let jailer = if self.jailer.is_some() { "with" } else { "without" };
        format!("{}, {jailer} its jailer", self.program.version)
    }

    fn is_emulated(&self) -> bool {
        false
    }

    fn needs_elf(&self) -> bool {
        true
    }

    fn sentence(&self, launch: Launch) -> anyhow::Result<Sentence> {
        let (mut sentence, path) = (Sentence::default(), text(&self.program.path));
        sentence.bind_libraries(&self.program);
        jail::give(launch.sockets, launch.id)?;
        sentence.bind(launch.sockets, file::SOCKETS, true);
        sentence.jail.kvm = true;
        let (id, dir) = (launch.id.to_string(), text(launch.dir));
        let jailer = self.jailer.as_deref().map(text);
        let mut argv = vec![&*path];
        if let Some(jailer) = &jailer {
            let name = self.program.path.file_name().context("Firecracker has no name")?;
            (sentence.above_root, sentence.jail.by_jailer) = (Path::new(name).join(NAME), true);
            argv = vec![jailer, "--id", NAME, "--exec-file", &path, "--chroot-base-dir", &dir];
            argv.extend(["--uid", &id, "--gid", &id, "--"]);
        } else {
            sentence.bind(&self.program.path, &path, false);
        }
        let api = format!("{}/{COMMAND_SOCKET}", file::SOCKETS);
        argv.extend(["--api-sock", &api, "--level", "Error"]);
        sentence.jail.argv = argv.into_iter().map(Into::into).collect();
        Ok(sentence)
    }

    fn listen(&self, _: Launch) -> anyhow::Result<Option<UnixListener>> {
        Ok(None)
    }

    fn start<'a>(
        &'a self,
        launch: Launch<'a>,
        _: Option<UnixListener>,
    ) -> BoxFuture<'a, anyhow::Result<Box<dyn Remote>>> {
        Box::pin(async move {
            let mut api = Api::connect(launch.sockets).await?;
            match launch.boots {
                true => api.boot(launch).await?,
                false => api.load(launch).await?,
            }
            Ok(Box::new(api) as Box<dyn Remote>)
        })
    }
}

struct Api(SendRequest<Full<Bytes>>);

impl Api {
    /// Waits for Firecracker to listen.
    async fn connect(sockets: &Path) -> anyhow::Result<Self> {
        // The real path may be longer than a socket's address can be.
        let folder = File::open(sockets)?;
        let path = format!("/proc/self/fd/{}/{COMMAND_SOCKET}", folder.as_raw_fd());
        let stream = loop {
            match UnixStream::connect(&path).await {
                Ok(stream) => break stream,
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        };
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn call(&mut self, method: Method, path: &str, body: Value) -> anyhow::Result<()> {
        let request = Request::builder().method(method).uri(path).body(body.to_string().into())?;
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_RESPONSE).collect().await.map(|body| body.to_bytes());
        let said = String::from_utf8_lossy(body.as_deref().unwrap_or_default());
        ensure!(head.status.is_success(), "Firecracker refused {path}: {said}");
        Ok(())
    }

    async fn boot(
        &mut self,
        Launch { shape, will_be_saved, .. }: Launch<'_>,
    ) -> anyhow::Result<()> {
        let machine = json!({
            "vcpu_count": shape.processors,
            "mem_size_mib": shape.memory_bytes >> 20,
            "track_dirty_pages": will_be_saved,
        });
        self.call(Method::PUT, "/machine-config", machine).await?;
        let source = json!({
            "kernel_image_path": file::KERNEL,
            "initrd_path": file::INITRD,
            "boot_args": format!("{KERNEL_OPTIONS} reboot=k -- vm vsock"),
        });
        self.call(Method::PUT, "/boot-source", source).await?;
        for (index, (path, writable)) in file::DISKS.into_iter().enumerate() {
            let drive = json!({
                "drive_id": format!("d{index}"),
                "path_on_host": path,
                "is_root_device": false,
                "is_read_only": !writable,
            });
            self.call(Method::PUT, &format!("/drives/d{index}"), drive).await?;
        }
        let vsock =
            json!({"guest_cid": 3, "uds_path": format!("{}/{PORT_SOCKETS}", file::SOCKETS)});
        self.call(Method::PUT, "/vsock", vsock).await?;
        self.call(Method::PUT, "/actions", json!({"action_type": "InstanceStart"})).await
    }

    async fn load(&mut self, launch: Launch<'_>) -> anyhow::Result<()> {
        let mut load = json!({
            "snapshot_path": file::STATE,
            "mem_backend": {"backend_type": "File", "backend_path": file::MEMORY},
            "resume_vm": true,
        });
        if launch.will_be_saved {
            load["track_dirty_pages"] = true.into();
        }
        self.call(Method::PUT, "/snapshot/load", load).await
    }
}

impl Remote for Api {
    fn save(&mut self) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            self.call(Method::PATCH, "/vm", json!({"state": "Paused"})).await?;
            // Only what has changed is written, over what the machine started from, so the file
            // stays sparse.
            let snapshot = json!({
                "snapshot_type": "Diff",
                "snapshot_path": file::NEW_STATE,
                "mem_file_path": file::MEMORY,
            });
            self.call(Method::PUT, "/snapshot/create", snapshot).await
        })
    }

    /// Nothing else makes it exit with 0.
    fn saw_reset(&mut self) -> BoxFuture<'_, bool> {
        Box::pin(async { true })
    }
}
