//! One shell process, and the lines that init says to it.
//!
//! Each builtin is written `\command NAME`, which no alias or function of that name can replace.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::time::timeout;

use super::desk::{COMMAND, Desk, OUTPUTS, STATE};
use super::state::{END, WHOLE};
use crate::children::Child;
use crate::init::family::{Family, Tag};
use crate::init::spawn::pipe;
use crate::init::{Init, Launch, Stdio};
use crate::stream::Stream;

const BASH_OPTIONS: [&str; 6] = ["--noprofile", "--norc", "--noediting", "+o", "history", "-i"];
/// /etc/profile itself is left out, because it replaces the image's PATH. Completions are slow to
/// load, and are of no use without a keyboard.
const PROFILE: &str = r#"for __rollfarm in /etc/profile.d/*.sh; do
case $__rollfarm in *completion*) ;; *) [ -r "$__rollfarm" ] && . "$__rollfarm";; esac; done
unset __rollfarm; [ "$BASH" ] && [ -r ~/.bashrc ] && . ~/.bashrc
"#;
/// Undoes what start-up files do for a person: history, prompts, and asking before removing.
const UNATTENDED: &str =
    r"\command unset HISTFILE PROMPT_COMMAND TMOUT MAIL MAILPATH; \command unalias rm cp mv";
const START_PATIENCE: Duration = Duration::from_secs(20);
const SAVE_PATIENCE: Duration = Duration::from_secs(10);
/// An interrupted shell is asked this often, and this many times, whether it is back.
const PROMPTING: Duration = Duration::from_millis(250);
const PROMPTS: u32 = 12;
/// Enough to hold a report whatever else the shell has printed before it.
const KEPT: usize = 64;

pub struct Session {
    pub process: Child,
    pub desk: Rc<Desk>,
    is_bash: bool,
    input: Stream,
    output: Stream,
    heard: Vec<u8>,
    reports: u64,
    last_code: i32,
}

impl Session {
    /// Starts bash, or else sh, and has it read the start-up files if `profile`, and then `state`.
    pub async fn start(
        init: &Init,
        launch: &Launch,
        desk: Rc<Desk>,
        profile: bool,
        state: &[u8],
    ) -> io::Result<Self> {
        let mut bashes = launch.candidates("bash").into_iter().chain(["/bin/bash".into()]);
        let bash = bashes.find(|path| access(path.as_str(), AccessFlags::X_OK).is_ok());
        let argv: Vec<String> = match &bash {
            Some(bash) => [bash.as_str()].into_iter().chain(BASH_OPTIONS).map(Into::into).collect(),
            None => vec!["/bin/sh".into(), "-i".into()],
        };
        let (input, output) = (pipe()?, pipe()?);
        // Prompts go to stderr.
        let stdio = Stdio::Separate([
            input.0,
            output.1,
            File::options().write(true).open("/dev/null")?.into(),
        ]);
        let process = launch.fork(init, stdio, || launch.exec_anywhere(&argv))?;
        let mut session = Self {
            process,
            desk,
            is_bash: bash.is_some(),
            input: Stream::new(input.1, Interest::WRITABLE)?,
            output: Stream::new(output.0, Interest::READABLE)?,
            heard: Vec::new(),
            reports: 0,
            last_code: 0,
        };

        let profile = if profile { PROFILE } else { "" };
        session.desk.write_command(&[profile.as_bytes(), state].concat())?;
        let (path, write_down) = (&session.desk.path, session.writing_down());
        // A shell ignores SIGINT that comes while it waits for a child that then dies of something
        // else. It takes one that it sends itself, from a trap, as an order to drop the command.
        let lines = format!(
            "\\command . {path}/{COMMAND} </dev/null >/dev/null\n{UNATTENDED}\n\
             \\command trap '\\command kill -INT $$' USR2; \\command trap '{write_down}' EXIT\n"
        );
        if !matches!(timeout(START_PATIENCE, session.ask(&lines, "")).await, Ok(Ok(_))) {
            session.kill().await;
            return Err(io::Error::other(format!("{} does not start", argv[0])));
        }
        Ok(session)
    }

    pub fn is_alive(&self) -> bool {
        !self.process.has_exited()
    }

    pub async fn kill(&self) {
        self.process.signal(Signal::SIGKILL);
        self.process.wait().await;
    }

    /// Runs the command on the desk. Returns its exit code, or the shell's if that exits.
    pub async fn run(&mut self, tag: Tag) -> i32 {
        let (path, [stdout, stderr], tag) = (&self.desk.path, OUTPUTS, tag.kibibytes());
        // Puts `$?` back, in a way that `set -e` does not mind.
        let status = match self.last_code {
            0 => String::new(),
            code => format!(
                "__rollfarm() {{ \\command unset -f __rollfarm; return {code}; }}; __rollfarm && :; "
            ),
        };
        let line = format!(
            "\\command ulimit -S -m {tag}; {status}\
             \\command . {path}/{COMMAND} </dev/null >{path}/{stdout} 2>{path}/{stderr}\n"
        );
        // After the report, so that it adds nothing to the wait. It is what is left of a shell that
        // is killed outright.
        let exports =
            format!("; {{ \\command export -p; \\command echo \"{END}\"; }} >|{path}/{STATE} || :");
        let answer = self.ask(&line, &exports).await;
        self.last_code = answer.unwrap_or(0);
        answer.unwrap_or_else(|code| code)
    }

    /// Kills a command's processes and gets the shell back, or else kills that too.
    pub async fn interrupt(&mut self, family: &Family<'_>) {
        self.last_code = 0;
        self.process.signal(Signal::SIGUSR2);
        self.process.signal(Signal::SIGCONT);
        let mut is_back = false;
        for _ in 0..PROMPTS {
            family.kill().await;
            // Asked again, because an interrupt may discard what the shell has read ahead.
            is_back = timeout(PROMPTING, self.ask("\n", "")).await.is_ok();
            if is_back {
                break;
            }
        }
        if !is_back {
            self.kill().await;
        }
        family.kill().await;
    }

    /// Has the shell write its whole state to the desk.
    pub async fn write_down(&mut self) {
        let line = self.writing_down() + "\n";
        let _ = timeout(SAVE_PATIENCE, self.ask(&line, "")).await;
    }

    fn writing_down(&self) -> String {
        let parts: &[&str] = match self.is_bash {
            true => &["shopt -p", "declare -p", "declare -f", "alias -p", "umask -p"],
            false => &["set", "export -p"],
        };
        let parts: String = parts.iter().map(|part| format!("\\command {part}; ")).collect();
        let path = &self.desk.path;
        format!(
            "{{ \\command echo \"{WHOLE}\"; {parts}\\command echo \"{END}\"; }} >|{path}/{STATE} || :"
        )
    }

    /// Says `lines`, and returns the exit code of the last. The error is that of the shell.
    async fn ask(&mut self, mut lines: &str, afterwards: &str) -> Result<i32, i32> {
        let process = self.process.clone();
        let talk = async {
            // Busybox reads ahead, and its applets would take what it has buffered for their own
            // input. So each line starts with a report, and the next is not said before that.
            if !self.is_bash && lines != "\n" {
                for line in std::mem::take(&mut lines).lines() {
                    self.report("", &format!("; {line}")).await?;
                }
            }
            self.report(lines, afterwards).await
        };
        tokio::select! {
            biased;
            Some(code) = talk => Ok(code),
            code = process.wait() => Err(code),
        }
    }

    /// Has the shell print its last exit code between two pieces of text, and waits for that.
    async fn report(&mut self, before: &str, afterwards: &str) -> Option<i32> {
        self.reports += 1;
        let mark = format!("\u{1}{}:", self.reports);
        let text =
            format!("{before}\\command printf '\\001{}:%d.' \"$?\"{afterwards}\n", self.reports);
        self.input.write_all(text.as_bytes()).await.ok()?;
        loop {
            let heard = String::from_utf8_lossy(&self.heard);
            let report = heard.rsplit_once(&mark).and_then(|(_, rest)| rest.split_once('.'));
            if let Some(code) = report.and_then(|(code, _)| code.parse().ok()) {
                return Some(code);
            }
            self.heard.drain(..self.heard.len().saturating_sub(KEPT));
            self.heard.reserve(KEPT * 16);
            self.output.read_buf(&mut self.heard).await.ok().filter(|length| *length > 0)?;
        }
    }
}
