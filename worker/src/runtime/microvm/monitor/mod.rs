//! The programs that run a machine. Each sees the same files in its jail, and each has the machine's
//! ports connect to the same sockets.

mod firecracker;
mod qemu;

use std::path::Path;

use futures::future::BoxFuture;
use tokio::net::UnixListener;

pub use self::firecracker::Firecracker;
pub use self::qemu::Qemu;
use super::jail::Sentence;
use super::program::Program;

/// Paths in a jail.
pub mod file {
    pub const KERNEL: &str = "/kernel";
    pub const INITRD: &str = "/initrd";
    /// The memory that the machine starts from, and that it is saved to.
    pub const MEMORY: &str = "/memory";
    /// All else of a machine that has been saved, and of one that is to be.
    pub const STATE: &str = "/state";
    pub const NEW_STATE: &str = "/new-state";
    /// Each with whether it is writable.
    pub const DISKS: [(&str, bool); 3] = [("/image", false), ("/added", false), ("/scratch", true)];
    pub const SOCKETS: &str = "/sockets";
}

/// A port's socket is named this, `_` and the port's number, as Firecracker has it.
pub const PORT_SOCKETS: &str = "port";
/// The socket on which a monitor is given commands.
pub const COMMAND_SOCKET: &str = "commands";

/// Only a panic is printed, and it ends the machine. Huge pages would make each clone copy more.
const KERNEL_OPTIONS: &str = "console=ttyS0 loglevel=1 panic=-1 oops=panic pci=off no_timer_check \
                              cryptomgr.notests rcupdate.rcu_expedited=1 transparent_hugepage=never \
                              i8042.noaux i8042.nomux i8042.dumbkbd init_on_alloc=0";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub memory_bytes: u64,
    pub processors: u32,
}

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// The machine's folder on the host, and the one in it that the jail has at [`file::SOCKETS`].
    pub dir: &'a Path,
    pub sockets: &'a Path,
    /// The monitor's user and group.
    pub id: u32,
    pub shape: Shape,
    /// It boots a kernel. If not, it goes on from a saved machine.
    pub boots: bool,
    pub will_be_saved: bool,
}

pub trait Monitor: Send + Sync {
    fn program(&self) -> &Program;

    fn describe(&self) -> String;

    fn is_emulated(&self) -> bool;

    /// Whether it takes only an uncompressed kernel.
    fn needs_elf(&self) -> bool;

    /// Its command, and the files that it needs besides the machine's.
    fn sentence(&self, launch: Launch) -> anyhow::Result<Sentence>;

    /// Listens at [`COMMAND_SOCKET`], if it is the monitor that dials.
    fn listen(&self, launch: Launch) -> anyhow::Result<Option<UnixListener>>;

    /// Sets the machine running, once the monitor has been started.
    fn start<'a>(
        &'a self,
        launch: Launch<'a>,
        listener: Option<UnixListener>,
    ) -> BoxFuture<'a, anyhow::Result<Box<dyn Remote>>>;
}

/// The means to command a running monitor.
pub trait Remote: Send {
    /// Stops the machine for good, and writes [`file::MEMORY`] and [`file::NEW_STATE`].
    fn save(&mut self) -> BoxFuture<'_, anyhow::Result<()>>;

    /// Whether a monitor that has exited with 0 did so because its machine reset itself.
    fn saw_reset(&mut self) -> BoxFuture<'_, bool>;
}
