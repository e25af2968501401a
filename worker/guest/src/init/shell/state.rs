//! What a shell leaves for the next one: a script that sets its variables and functions again.

use bytes::Bytes;

/// The first line of a whole state. One without it has only the exported variables.
pub const WHOLE: &str = "#whole";
/// In a whole state, the line that ends the traps and variables. What follows is kept as it is.
pub const VERBATIM: &str = "#verbatim";
/// The last line of either. One without it was cut short.
pub const END: &str = "#end";
const TRAP: &[u8] = b"trap -- ";
/// Variables that belong to one shell process, or to one episode. Copying RANDOM, for one, would
/// give all forks the same numbers.
const NOT_KEPT: [&str; 19] = [
    "_",
    "DIRSTACK",
    "EPOCHREALTIME",
    "EPOCHSECONDS",
    "EUID",
    "FUNCNAME",
    "GROUPS",
    "HISTCMD",
    "LINENO",
    "OPTIND",
    "PIPESTATUS",
    "PPID",
    "RANDOM",
    "ROLLFARM_SEED",
    "SECONDS",
    "SHELLOPTS",
    "SHLVL",
    "SRANDOM",
    "UID",
];
/// Words of a command that may change more than the directory and the exported variables.
const DEFINING: &str = "alias declare eval for function let mapfile read readarray readonly shopt \
                        source trap typeset ulimit umask unalias unset";
/// Words after which a command can start.
const LEADING: &str = "! { builtin command do elif else if then time until while";

#[derive(Default)]
pub struct State {
    whole: Vec<u8>,
    /// Newer than `whole`, if not empty.
    exports: Vec<u8>,
}

impl State {
    pub fn from_bytes(script: &[u8]) -> Self {
        Self { whole: script.into(), exports: Vec::new() }
    }

    pub fn to_bytes(&self) -> Bytes {
        [&self.whole[..], &self.exports].concat().into()
    }

    /// Takes in what a shell has written down.
    pub fn update(&mut self, written: &[u8]) {
        if !is_complete(written) {
            return;
        }
        let (mut kept, mut length) = (Vec::new(), 0);
        for statement in statements(written) {
            length += statement.len();
            if !statement.starts_with(TRAP) && variable(statement).is_none_or(is_kept) {
                kept.extend(statement);
            }
        }
        kept.extend(&written[length..]);
        if written.starts_with(WHOLE.as_bytes()) {
            *self = Self { whole: kept, exports: Vec::new() };
        } else {
            self.exports = kept;
        }
    }

    /// The script for a shell that has started with the variables `inherited`.
    pub fn restoring<'a>(&self, inherited: impl Iterator<Item = &'a String>) -> Vec<u8> {
        let script = self.to_bytes();
        if script.is_empty() {
            return Vec::new();
        }
        let is_name =
            |name: &&String| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let unset = inherited.filter(is_name).filter(|name| is_kept(name));
        let unset: String = unset.map(|name| format!("\\command unset {name}\n")).collect();
        let go_back = r#"__rollfarm=${OLDPWD-}; \command cd "$PWD"; OLDPWD=$__rollfarm; \command unset __rollfarm"#;
        [unset.as_bytes(), &script, go_back.as_bytes()].concat()
    }
}

pub fn is_complete(written: &[u8]) -> bool {
    written.trim_ascii_end().ends_with(END.as_bytes())
}

/// Whether a command's text suggests that the whole state is worth writing down after it.
pub fn may_define(command: &[u8]) -> bool {
    let is_in = |list: &str, word: &[u8]| list.split(' ').any(|known| known.as_bytes() == word);
    let defines = |part: &[u8]| {
        let words = part.split(|byte| byte.is_ascii_whitespace() || *byte == b'\\');
        let mut words = words.filter(|word| !word.is_empty());
        // Anywhere else, as in `git add .`, a dot is a folder.
        words.clone().find(|word| !is_in(LEADING, word)) == Some(b".")
            || words.any(|word| is_in(DEFINING, word))
    };
    command.iter().any(|byte| b"=(".contains(byte))
        || command.split(|byte| b";&|)\n".contains(byte)).any(defines)
}

/// What a whole state says the shell will run when it exits, as one quoted word.
pub fn exit_trap(written: &[u8]) -> Option<&[u8]> {
    statements(written).find_map(|line| line.strip_prefix(TRAP)?.strip_suffix(b" EXIT\n"))
}

/// The lines before [`VERBATIM`]. A newline within quotes does not end one.
fn statements(mut script: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        // `$` stands for `$'`, in which a backslash escapes.
        let (mut quote, mut at) = (None, 0);
        loop {
            match (quote, &script[at.min(script.len())..]) {
                (_, []) => return None,
                (None, [b'\n', ..]) => break,
                (None | Some(b'"' | b'$'), [b'\\', ..]) => at += 1,
                (None, [b'$', b'\'', ..]) => (quote, at) = (Some(b'$'), at + 1),
                (None, [mark @ (b'"' | b'\''), ..]) => quote = Some(*mark),
                (Some(b'"'), [b'"', ..]) | (Some(b'\'' | b'$'), [b'\'', ..]) => quote = None,
                _ => {}
            }
            at += 1;
        }
        let statement;
        (statement, script) = script.split_at(at + 1);
        Some(statement).filter(|line| !line.starts_with(VERBATIM.as_bytes()))
    })
}

fn is_kept(name: &str) -> bool {
    !NOT_KEPT.contains(&name) && (!name.starts_with("BASH") || name == "BASH_ENV")
}

/// The variable that a line of `declare -p`, `export -p` or `set` is about.
fn variable(line: &[u8]) -> Option<&str> {
    let head = line.split(|byte| matches!(byte, b'=' | b'\n')).next()?;
    match str::from_utf8(head).ok()?.split(' ').collect::<Vec<_>>()[..] {
        ["declare", _, name] | ["export", name] | [name] => Some(name),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{State, may_define};

    #[test]
    fn a_dot_may_define_only_where_it_is_the_command() {
        for command in [". env", "cd x && . env", "if true; then \\. env; fi", "ls\n . env"] {
            assert!(may_define(command.as_bytes()), "{command}");
        }
        for command in ["git add .", "find . -name x | wc -l"] {
            assert!(!may_define(command.as_bytes()), "{command}");
        }
    }

    #[test]
    fn a_state_keeps_the_newest_of_what_was_written_whole() {
        let mut state = State::default();
        state.update(b"#whole\ndeclare -i RANDOM=\"7\"\ndeclare -- a=\"1\"\nPPID='1'\n#end\n");
        state.update(b"declare -x B=\"1\"\n#end\n");
        state.update(b"declare -x B=\"2\"\ndeclare -x ROLLFARM_SEED=\"5\"\n#end\n");
        state.update(b"declare -x B=\"cut sh");
        assert_eq!(
            state.to_bytes(),
            "#whole\ndeclare -- a=\"1\"\n#end\ndeclare -x B=\"2\"\n#end\n"
        );
    }
}
