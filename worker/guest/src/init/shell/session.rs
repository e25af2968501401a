//! One shell process, and the lines that init says to it.
//!
//! Each builtin is written `\command NAME`, which no alias or function of that name can replace.
//! A shell that a command has left unfit for these lines is killed, and another takes its place.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::time::timeout;

use super::desk::{COMMAND, Desk, OUTPUTS, STATE};
use super::state::{self, END, VERBATIM, WHOLE};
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
/// What a shell prints before it kills itself rather than begin a command.
const UNFIT: &str = "\u{2}unfit";
/// Ends a report that was made without `command`.
const LAST_REPORT: char = '!';
/// How our part of the trap on EXIT starts.
const OUR_TRAP: &str = r#"\command eval "#;

pub struct Session {
    pub process: Child,
    pub desk: Rc<Desk>,
    is_bash: bool,
    /// Whether it passed [`Self::check`] when new, so that a failure later is a command's doing.
    was_fit: bool,
    /// It has made its last report and been killed, though it may not have exited yet.
    is_spent: bool,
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
            was_fit: false,
            is_spent: false,
            input: Stream::new(input.1, Interest::WRITABLE)?,
            output: Stream::new(output.0, Interest::READABLE)?,
            heard: Vec::new(),
            reports: 0,
            last_code: 0,
        };

        let start_up = if profile { PROFILE } else { "" };
        session.desk.write_command(&[start_up.as_bytes(), state].concat())?;
        let (path, on_exit, check) =
            (&session.desk.path, session.on_exit(), session.check(launch.tag));
        // A shell ignores SIGINT that comes while it waits for a child that then dies of something
        // else. It takes one that it sends itself, from a trap, as an order to drop the command.
        let lines = format!(
            "\\command . {path}/{COMMAND} </dev/null >/dev/null\n{UNATTENDED}\n\
             \\command trap '\\command kill -INT $$' USR2; \\command trap '{on_exit}' EXIT; {check}\n"
        );
        match timeout(START_PATIENCE, session.ask(&lines, "")).await {
            Ok(Ok(code)) if code == 0 || !profile => {
                session.was_fit = code == 0;
                Ok(session)
            }
            _ => {
                session.kill().await;
                Err(io::Error::other(format!("{} does not start", argv[0])))
            }
        }
    }

    /// Puts the tag on the shell. Fails if it cannot take that, or cannot source a command: after
    /// `ulimit -m`, `set -r` or `enable -n .`, for example.
    fn check(&self, tag: Tag) -> String {
        let (path, tag) = (&self.desk.path, tag.kibibytes());
        format!("\\command ulimit -S -m {tag} && \\command . /dev/null <{path}/{COMMAND} 2>&1")
    }

    pub fn is_alive(&self) -> bool {
        !self.is_spent && !self.process.has_exited()
    }

    pub async fn kill(&self) {
        self.process.signal(Signal::SIGKILL);
        self.process.wait().await;
    }

    /// Runs the command on the desk. Returns its exit code, or the shell's if that exits, or `None`
    /// if the shell was unfit to begin it and is now dead.
    pub async fn run(&mut self, tag: Tag) -> Option<i32> {
        let (path, [stdout, stderr], check) = (&self.desk.path, OUTPUTS, self.check(tag));
        let give_up = match self.was_fit {
            true => r#"\command eval '\command printf "\002unfit"; \command kill -9 $$'"#,
            false => ":",
        };
        // Puts `$?` back, in a way that `set -e` does not mind.
        let status = match self.last_code {
            0 => String::new(),
            code => format!(
                "__rollfarm() {{ \\command unset -f __rollfarm; return {code}; }}; __rollfarm && :; "
            ),
        };
        let line = format!(
            "{check} || {give_up}; {status}\
             \\command . {path}/{COMMAND} </dev/null >{path}/{stdout} 2>{path}/{stderr}\n"
        );
        // After the report, so that it adds nothing to the wait. It is what is left of a shell that
        // is killed outright.
        let exports = format!("; {}", self.writing_exports());
        let answer = self.ask(&line, &exports).await;
        self.last_code = answer.unwrap_or(0);
        match answer {
            Err(_) if self.gave_up() => None,
            Ok(code) | Err(code) => Some(code),
        }
    }

    /// Whether the last words of a dead shell were [`UNFIT`].
    fn gave_up(&mut self) -> bool {
        let mut unread = [0; KEPT * 16];
        let length = rustix::io::read(&self.output, &mut unread).unwrap_or(0);
        self.heard.extend(&unread[..length]);
        String::from_utf8_lossy(&self.heard).contains(UNFIT)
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

    /// Has the shell write its whole state, and returns that. If a command has replaced our trap on
    /// EXIT, puts ours in front of that command's.
    pub async fn take_stock(&mut self) -> Vec<u8> {
        self.write_down().await;
        let written = self.desk.read_state();
        let theirs = state::exit_trap(&written).unwrap_or_default();
        let line = if !state::is_complete(&written) {
            // There may still be room for these.
            self.writing_exports()
        } else if theirs.get(1..).is_some_and(|text| text.starts_with(OUR_TRAP.as_bytes()))
            && String::from_utf8_lossy(theirs).contains(&self.desk.path)
        {
            return written;
        } else {
            let ours = format!("\\command trap '{}\n'", self.on_exit());
            if self.desk.write_command(&[ours.as_bytes(), theirs, b" EXIT"].concat()).is_err() {
                return written;
            }
            format!("\\command . {}/{COMMAND}", self.desk.path)
        };
        let _ = timeout(SAVE_PATIENCE, self.ask(&(line + "\n"), "")).await;
        written
    }

    /// Writes the whole state, and leaves `$?` as it was for whatever else the trap does.
    fn on_exit(&self) -> String {
        let write_down = self.writing_down().replace('"', "\\\"");
        format!(
            "{OUR_TRAP}\"{write_down}; __rollfarm() {{ return $?; }}\"; __rollfarm && \\command :"
        )
    }

    fn writing_exports(&self) -> String {
        let path = &self.desk.path;
        format!("{{ \\command export -p; \\command echo \"{END}\"; }} >|{path}/{STATE} || :")
    }

    fn writing_down(&self) -> String {
        let verbatim = format!("echo \"{VERBATIM}\"");
        let parts: &[&str] = match self.is_bash {
            true => {
                &["trap", "shopt -p", "declare -p", &verbatim, "declare -f", "alias -p", "umask -p"]
            }
            false => &["trap", "set", "export -p"],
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
        let print = format!(
            "\\command printf '\\001{}:%d.' \"$__rollfarm\"; \\command unset __rollfarm",
            self.reports
        );
        let text = match self.is_bash {
            // Any builtin of bash can be replaced or disabled. If `command` has been, the variable
            // is still set, and the report is made by the error message of an expansion.
            true => format!(
                "{before}__rollfarm=$?; {print}{afterwards}\n[[ ${{__rollfarm-}} ]] && \
                 {{ ${{__rollfarm_unset?{mark}$__rollfarm{LAST_REPORT}}}; }} 2>&1\n"
            ),
            false => format!("{before}__rollfarm=$?; \\unset -f command; {print}{afterwards}\n"),
        };
        self.input.write_all(text.as_bytes()).await.ok()?;
        loop {
            let heard = String::from_utf8_lossy(&self.heard);
            let report = heard.split_once(&mark).and_then(|(_, rest)| {
                let (code, end) = rest.split_at(rest.find(['.', LAST_REPORT])?);
                Some((code.parse().ok()?, end.starts_with(LAST_REPORT)))
            });
            if let Some((code, is_last)) = report {
                if is_last {
                    self.is_spent = true;
                    self.process.signal(Signal::SIGKILL);
                }
                return Some(code);
            }
            self.heard.drain(..self.heard.len().saturating_sub(KEPT));
            self.heard.reserve(KEPT * 16);
            self.output.read_buf(&mut self.heard).await.ok().filter(|length| *length > 0)?;
        }
    }
}
