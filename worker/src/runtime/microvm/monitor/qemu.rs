//! QEMU's `microvm` machine, on KVM or emulated, commanded over QMP.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures::future::BoxFuture;
use rollfarm_guest::vm::Port;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Command;

use super::{COMMAND_SOCKET, KERNEL_OPTIONS, Launch, Monitor, PORT_SOCKETS, Remote, file};
use crate::runtime::microvm::jail::{self, Sentence, text};
use crate::runtime::microvm::program::{self, Program};
use crate::state;

/// The first that can clone from a memory file which it may not write to.
const OLDEST: (u32, u32) = (8, 2);
const FIRMWARE: [&str; 4] = ["bios-microvm.bin", "linuxboot_dma.bin", "pvh.bin", "kvmvapic.bin"];
const FIRMWARE_FOLDER: &str = "/firmware";
/// Before QEMU 10, distributions keep the emulator in a module, beside their libraries.
const EMULATOR_MODULE: &str = "qemu/accel-tcg-x86_64.so";
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
const MAX_MESSAGE: u64 = 64 << 10;

#[derive(Clone)]
pub struct Qemu {
    program: Program,
    firmware: Vec<PathBuf>,
    emulated: bool,
}

impl Qemu {
    pub async fn open(path: PathBuf) -> anyhow::Result<Self> {
        let program = Program::examine(path).await?;
        ensure!(
            program.release().is_some_and(|release| release >= OLDEST),
            "it says {:?}, and QEMU 8.2 or later is needed; Debian 12 has one in its backports",
            program.version
        );
        let folders = program::output(Command::new(&program.path).args(["-L", "help"])).await?;
        let find = |name| folders.lines().map(|dir| Path::new(dir).join(name)).find(|p| p.exists());
        let firmware = FIRMWARE.into_iter().filter_map(find).collect();
        Ok(Self { program, firmware, emulated: false })
    }

    pub fn emulating(self) -> Self {
        Self { emulated: true, ..self }
    }

    fn arguments(&self, launch: Launch) -> Vec<String> {
        let Launch { shape, boots, will_be_saved, .. } = launch;
        let (size, sockets) = (shape.memory_bytes, file::SOCKETS);
        let in_file = format!("memory-backend-file,mem-path={}", file::MEMORY);
        let memory = match (boots, will_be_saved) {
            (_, true) => format!("{in_file},share=on"),
            (false, false) => format!("{in_file},share=off,readonly=on,rom=off"),
            (true, false) => "memory-backend-ram".into(),
        };
        // Emulation is slow at five levels of page tables and at the string instructions.
        let processor = match self.emulated {
            true => "tcg,tb-size=128 -cpu max,la57=off,erms=off,fsrm=off",
            false => "kvm -cpu host,vmx=off,svm=off",
        };
        let mut line = format!(
            "-M microvm,acpi=on,rtc=on,pit=on,pic=on,memory-backend=ram -accel {processor} \
             -smp {} -m {size}B -object {memory},id=ram,size={size} \
             -object main-loop,id=loop,thread-pool-max=8 -L {FIRMWARE_FOLDER} -sandbox {SANDBOX} \
             -nodefaults -no-user-config -display none -no-reboot \
             -chardev stdio,id=console,signal=off -serial chardev:console \
             -chardev socket,id=qmp,path={sockets}/{COMMAND_SOCKET} -mon qmp,mode=control \
             -device virtio-serial-device,max_ports=4",
            shape.processors
        );
        for port in [Port::Control, Port::Slot, Port::Share].map(|port| port as u32) {
            line += &format!(
                " -chardev socket,id=p{port},path={sockets}/{PORT_SOCKETS}_{port} \
                 -device virtserialport,chardev=p{port},nr={port}"
            );
        }
        for (index, (path, writable)) in file::DISKS.into_iter().enumerate() {
            let access = if writable { "cache=unsafe,werror=report" } else { "readonly=on" };
            line += &format!(
                " -drive if=none,id=d{index},file={path},format=raw,file.locking=off,{access} \
                 -device virtio-blk-device,drive=d{index}"
            );
        }
        let mut arguments: Vec<String> = line.split(' ').map(Into::into).collect();
        if !boots {
            arguments.extend(["-incoming", "defer"].map(Into::into));
            return arguments;
        }
        // An emulated machine has the host's counter, and no exact clock to measure it by.
        let emulation = match self.emulated {
            true => format!("tsc_early_khz={} tsc=reliable mitigations=off", *COUNTER_KHZ),
            false => String::new(),
        };
        let options = format!("{KERNEL_OPTIONS} reboot=t {emulation} -- vm serial");
        let boot = ["-kernel", file::KERNEL, "-initrd", file::INITRD, "-append", &options];
        arguments.extend(boot.map(Into::into));
        arguments
    }
}

/// How fast the host's time-stamp counter runs.
static COUNTER_KHZ: LazyLock<u128> = LazyLock::new(|| {
    // Of several readings, the one that was held up least.
    let read = || {
        let readings = (0..8).map(|_| (Instant::now(), counter(), Instant::now()));
        readings.min_by_key(|(before, _, after)| *after - *before).map(|(at, ticks, _)| (at, ticks))
    };
    let first = read();
    std::thread::sleep(Duration::from_millis(10));
    first.zip(read()).map_or(0, |((began, from), (ended, to))| {
        u128::from(to.wrapping_sub(from)) * 1_000_000 / (ended - began).as_nanos()
    })
});

fn counter() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

impl Monitor for Qemu {
    fn program(&self) -> &Program {
        &self.program
    }

    fn describe(&self) -> String {
        let (major, minor) = self.program.release().unwrap_or_default();
        format!("QEMU {major}.{minor}, {}", if self.emulated { "emulated" } else { "on KVM" })
    }

    fn is_emulated(&self) -> bool {
        self.emulated
    }

    fn needs_elf(&self) -> bool {
        false
    }

    fn sentence(&self, launch: Launch) -> anyhow::Result<Sentence> {
        let (mut sentence, path) = (Sentence::default(), text(&self.program.path));
        sentence.bind(&self.program.path, &path, false);
        sentence.bind_libraries(&self.program);
        sentence.bind(launch.sockets, file::SOCKETS, false);
        for firmware in &self.firmware {
            let name = firmware.file_name().unwrap_or_default().display();
            sentence.bind(firmware, &format!("{FIRMWARE_FOLDER}/{name}"), false);
        }
        let mut modules = self.program.libraries.iter().map(|l| l.with_file_name(EMULATOR_MODULE));
        if let Some(module) = modules.find(|module| self.emulated && module.exists()) {
            sentence.bind(&module, &format!("/{EMULATOR_MODULE}"), false);
            sentence.jail.env.insert("QEMU_MODULE_DIR".into(), "/qemu".into());
        }
        sentence.jail.kvm = !self.emulated;
        sentence.jail.argv = [vec![path], self.arguments(launch)].concat();
        Ok(sentence)
    }

    fn listen(&self, launch: Launch) -> anyhow::Result<Option<UnixListener>> {
        let listener = state::listen(launch.sockets, COMMAND_SOCKET)?;
        jail::give(&launch.sockets.join(COMMAND_SOCKET), launch.id)?;
        Ok(Some(listener))
    }

    fn start<'a>(
        &'a self,
        launch: Launch<'a>,
        listener: Option<UnixListener>,
    ) -> BoxFuture<'a, anyhow::Result<Box<dyn Remote>>> {
        Box::pin(async move {
            let (stream, _) = listener.context("nothing listens for QEMU")?.accept().await?;
            let mut qmp = Qmp(BufReader::new(stream));
            qmp.execute("qmp_capabilities", json!({})).await?;
            // With this, memory stays in its file and out of the saved state.
            let on = ["x-ignore-shared", "events"].map(|c| json!({"capability": c, "state": true}));
            qmp.execute("migrate-set-capabilities", json!({"capabilities": on})).await?;
            if !launch.boots {
                qmp.migrate("migrate-incoming", file::STATE).await?;
                qmp.execute("cont", json!({})).await?;
            }
            Ok(Box::new(qmp) as Box<dyn Remote>)
        })
    }
}

struct Qmp(BufReader<UnixStream>);

impl Qmp {
    async fn send(&mut self, command: &str, arguments: Value) -> anyhow::Result<()> {
        let line = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        Ok(self.0.write_all(line.as_bytes()).await?)
    }

    /// Events come at any time, between the replies.
    async fn next(&mut self) -> anyhow::Result<Value> {
        let mut line = Vec::new();
        (&mut self.0).take(MAX_MESSAGE).read_until(b'\n', &mut line).await?;
        let message: Value = serde_json::from_slice(&line).context("QEMU stopped answering")?;
        if let Some(error) = message["error"]["desc"].as_str() {
            bail!("QEMU says {error:?}");
        }
        Ok(message)
    }

    async fn execute(&mut self, command: &str, arguments: Value) -> anyhow::Result<()> {
        self.send(command, arguments).await?;
        while self.next().await?.get("return").is_none() {}
        Ok(())
    }

    async fn migrate(&mut self, command: &str, path: &str) -> anyhow::Result<()> {
        self.send(command, json!({"uri": format!("file:{path}")})).await?;
        let (mut replied, mut completed) = (false, false);
        while !(replied && completed) {
            let message = self.next().await?;
            ensure!(message["data"]["status"] != "failed", "QEMU's `{command}` failed");
            replied |= message.get("return").is_some();
            completed |= message["data"]["status"] == "completed";
        }
        Ok(())
    }
}

impl Remote for Qmp {
    fn save(&mut self) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(async {
            self.execute("stop", json!({})).await?;
            self.migrate("migrate", file::NEW_STATE).await
        })
    }

    /// QEMU also exits with 0 when it is asked to by a signal.
    fn saw_reset(&mut self) -> BoxFuture<'_, bool> {
        Box::pin(async {
            while let Ok(message) = self.next().await {
                if message["event"] == "SHUTDOWN" {
                    return message["data"]["guest"] == true;
                }
            }
            // So many events came before it that this one was never sent, which takes a guest.
            true
        })
    }
}
