//! Finds the images that a Dockerfile builds on. The rest of it is Docker's to understand.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

/// An image's name, and where the Dockerfile spells it.
#[derive(Debug, PartialEq)]
pub struct Base {
    pub name: String,
    pub place: Range<usize>,
}

/// The images in `FROM` and `COPY --from`, in order, without the Dockerfile's own stages.
pub fn bases(text: &str, arguments: &[(String, String)]) -> Vec<Base> {
    let mut variables = HashMap::new();
    let mut stages = HashSet::from(["scratch".to_owned()]);
    let (mut bases, mut has_begun) = (Vec::new(), false);
    for words in instructions(text) {
        let word = |index: usize| words.get(index).map_or("", |place| &text[place.clone()]);
        let flags = (1..).take_while(|&index| word(index).starts_with("--")).count();
        let (place, stage) = match &*word(0).to_uppercase() {
            "ARG" if !has_begun => {
                for declared in (1..words.len()).map(word) {
                    let (name, default) = declared.split_once('=').unwrap_or((declared, ""));
                    let given = arguments.iter().rfind(|(given, _)| given == name);
                    let value = given.map(|(_, value)| value.clone());
                    if let Some(value) = value.or_else(|| expand(default, &variables)) {
                        variables.insert(name, value);
                    }
                }
                continue;
            }
            "FROM" => {
                has_begun = true;
                (words.get(flags + 1).cloned(), word(flags + 3))
            }
            "COPY" => {
                let from = (1..=flags).find(|&index| word(index).starts_with("--from="));
                (from.map(|index| words[index].start + "--from=".len()..words[index].end), "")
            }
            _ => continue,
        };
        if let Some(place) = place
            && let Some(name) = expand(&text[place.clone()], &variables)
            && !stages.contains(&name.to_lowercase())
            && !name.bytes().all(|byte| byte.is_ascii_digit())
        {
            bases.push(Base { name, place });
        }
        stages.insert(stage.to_lowercase());
    }
    bases
}

/// The words of each instruction, without comments and here-documents.
fn instructions(text: &str) -> Vec<Vec<Range<usize>>> {
    let place = |part: &str| {
        let start = part.as_ptr().addr() - text.as_ptr().addr();
        start..start + part.len()
    };
    let (mut all, mut words) = (Vec::new(), Vec::new());
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    while let Some(line) = lines.next() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let continued = line.strip_suffix('\\');
        words.extend(continued.unwrap_or(line).split_whitespace().map(place));
        if continued.is_none() {
            for end in words.iter().filter_map(|word| here_document(&text[word.clone()])) {
                // `<<` in a quoted string starts none, and has no line to end it.
                if lines.clone().any(|line| line == end) {
                    lines.find(|&line| line == end);
                }
            }
            all.push(std::mem::take(&mut words));
        }
    }
    all.push(words);
    all
}

/// The line that ends the here-document which this word starts.
fn here_document(word: &str) -> Option<&str> {
    let end = word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")?;
    Some(end.trim_start_matches('-').trim_matches(['"', '\''])).filter(|end| !end.is_empty())
}

/// None if the word uses a variable or a form that only Docker knows.
fn expand(word: &str, variables: &HashMap<&str, String>) -> Option<String> {
    let word = word.replace(['"', '\''], "");
    let mut parts = word.split('$');
    let mut expanded = parts.next()?.to_owned();
    for part in parts {
        let (name, rest) = match part.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => part.split_at(
                part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len()),
            ),
        };
        let value = match name.split_once(":-") {
            Some((name, or)) => variables.get(name).filter(|it| !it.is_empty()).map_or(or, |it| it),
            None => variables.get(name)?,
        };
        expanded.extend([value, rest]);
    }
    Some(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found<'a>(text: &'a str, arguments: &[(String, String)]) -> Vec<(String, &'a str)> {
        bases(text, arguments).into_iter().map(|base| (base.name, &text[base.place])).collect()
    }

    #[test]
    fn stages_are_not_images() {
        let text = "\u{feff}from --platform=linux/amd64 a:1 AS Tools\r\n\r\nFROM tools\r\n\
                    FROM scratch\r\nCOPY --from=0 / /\r\nCOPY --chown=1 --from=b /x /\r\n\
                    FROM \\\r\n # why\r\n c";
        assert_eq!(found(text, &[]), [("a:1".into(), "a:1"), ("b".into(), "b"), ("c".into(), "c")]);
    }

    #[test]
    fn arguments_are_expanded() {
        let text =
            "ARG V=1\nARG BASE=\"a:$V\"\nFROM ${BASE}-x\nARG V=2\nFROM ${NONE:-b}:$V\nFROM $WHAT";
        let names = |arguments| found(text, arguments).into_iter().map(|(name, _)| name);
        assert!(names(&[]).eq(["a:1-x", "b:1"]));
        assert!(names(&[("V".into(), "9".into())]).eq(["a:9-x", "b:9"]));
    }

    #[test]
    fn text_inside_another_instruction_is_left_alone() {
        let text = "FROM a\nRUN python3 <<'END'\nfrom os import path\nEND\nRUN echo \\\nFROM b\n\
                    RUN echo '1 <<2'\nFROM c";
        assert_eq!(found(text, &[]), [("a".into(), "a"), ("c".into(), "c")]);
    }
}
