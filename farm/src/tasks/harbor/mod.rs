//! Harbor's task folders: `task.toml`, `instruction.md`, `environment/`, `tests/` and `solution/`.

mod config;
mod folder;
mod ignore;
mod settings;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use rollfarm_proto::v1::verifier::{Check, OnFailure};
use rollfarm_proto::v1::{
    CommandCheck, File, ImageBuild, Solution, Task, Verifier, command_check, file::Kind,
};

use self::config::{Config, Environment};
use self::folder::{DOCKERFILE, Use};
use self::settings::{ARTIFACTS_FOLDER, user, variables};
use super::{Error, json, validate};

pub const CONFIG: &str = "task.toml";
/// Harbor's default for a verifier, and for a build.
const DEFAULT_SECONDS: f64 = 600.0;

/// Reads the task in `root`, or every task below it, in the order of their paths.
pub fn load(root: &Path) -> Result<Vec<Task>, Error> {
    let mut folders = Vec::new();
    find(root, &mut HashSet::new(), &mut folders)?;
    if folders.is_empty() {
        return Err(Error::new(
            root,
            "it holds no task.toml; name a Harbor task, or a file of rows",
        ));
    }
    let mut seen = HashMap::new();
    let read = |folder: &PathBuf| {
        let task = task(folder)?;
        validate(&task).map_err(|message| Error::new(folder, message))?;
        if let Some(other) = seen.insert(task.id.clone(), folder.clone()) {
            let (id, other) = (&task.id, other.display());
            let message = format!("the id `{id}` is also that of {other}; set `name` under [task]");
            return Err(Error::new(folder, message));
        }
        Ok(task)
    };
    folders.iter().map(read).collect()
}

fn find(folder: &Path, seen: &mut HashSet<PathBuf>, found: &mut Vec<PathBuf>) -> Result<(), Error> {
    let failed = |error| Error::new(folder, error);
    if !seen.insert(folder.canonicalize().map_err(failed)?) {
        return Ok(());
    }
    // A task that has lost its task.toml is reported, not passed over.
    if folder.join(CONFIG).exists()
        || (folder.join("instruction.md").exists() && folder.join("tests").is_dir())
    {
        found.push(folder.into());
        return Ok(());
    }
    let mut children = Vec::new();
    for entry in fs::read_dir(folder).map_err(failed)? {
        let entry = entry.map_err(failed)?;
        if entry.path().is_dir() && !entry.file_name().as_encoded_bytes().starts_with(b".") {
            children.push(entry.path());
        }
    }
    children.sort();
    children.iter().try_for_each(|child| find(child, seen, found))
}

fn task(dir: &Path) -> Result<Task, Error> {
    let required = |name| {
        folder::text(&dir.join(name))?
            .ok_or_else(|| Error::new(dir, format_args!("{name} is missing")))
    };
    let refused = |message: String| Error::new(&dir.join(CONFIG), message);
    let config = parse(&dir.join(CONFIG), &required(CONFIG)?)?;
    config.refuse_unsupported().map_err(refused)?;
    let environment = &config.environment;
    let (image, build) = image(dir, "environment", Some(environment))?.ok_or_else(|| {
        Error::new(dir, "it has no image; add environment/Dockerfile, or set `docker_image`")
    })?;

    let shared =
        |path: &str| File { path: path.into(), kind: Some(Kind::Folder(true)), mode: 0o777 };
    let mut files = vec![shared("/logs/agent"), shared(ARTIFACTS_FOLDER)];
    // With a ready-made image, Harbor copies `environment/` to the working directory.
    if dir.join("environment").is_dir() && !dir.join("environment").join(DOCKERFILE).exists() {
        files.extend(folder::read(dir, "environment", Use::Upload)?);
    }
    let (network, verifier_network) = config.networks().map_err(refused)?;
    if network != verifier_network {
        return Err(refused(
            "`network_mode` must be the same for the agent and the verifier".into(),
        ));
    }
    let id = match &config.task {
        Some(package) => package.name.clone(),
        None => {
            let real = dir.canonicalize().map_err(|error| Error::new(dir, error))?;
            real.file_name().unwrap_or_default().to_string_lossy().into()
        }
    };
    Ok(Task {
        id,
        instruction: without_canary(&required("instruction.md")?),
        image,
        build,
        workdir: environment.workdir.clone(),
        user: user(config.agent.user.as_ref()),
        env: variables("environment", &environment.env).map_err(refused)?,
        files,
        setup: config.metadata.rollfarm.setup.clone(),
        limits: Some(config.limits().map_err(refused)?),
        network: Some(network),
        verifier: Some(verifier(dir, &config)?),
        solution: solution(dir, &config)?,
        ..Task::default()
    })
}

fn parse(path: &Path, text: &str) -> Result<Config, Error> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.as_bytes().get(..span.start));
        let Some(before) = before else { return Error::new(path, error.message()) };
        let line = json::newlines(before);
        let source = json::start_of(text.lines().nth(line).unwrap_or_default());
        Error::at(path, line + 1, format_args!("`{source}`: {}", error.message().trim()))
    })
}

/// The image that a table names, or else the one that the folder `name` builds.
fn image(
    dir: &Path,
    name: &str,
    table: Option<&Environment>,
) -> Result<Option<(String, Option<ImageBuild>)>, Error> {
    let compose = dir.join(name).join("docker-compose.yaml");
    if compose.exists() {
        return Err(Error::new(
            &compose,
            "Docker Compose is not supported; a task has one sandbox",
        ));
    }
    if let Some(table) = table.filter(|table| !table.docker_image.is_empty()) {
        return Ok(Some((table.docker_image.clone(), None)));
    }
    if !dir.join(name).join(DOCKERFILE).exists() {
        return Ok(None);
    }
    let build = ImageBuild {
        context: folder::read(dir, name, Use::Build)?,
        timeout_seconds: seconds(table.map_or(0.0, |table| table.build_timeout_sec)),
        ..ImageBuild::default()
    };
    Ok(Some((String::new(), Some(build))))
}

fn seconds(given: f64) -> f64 {
    if given == 0.0 { DEFAULT_SECONDS } else { given }
}

fn verifier(dir: &Path, config: &Config) -> Result<Verifier, Error> {
    let refused = |message: String| Error::new(&dir.join(CONFIG), message);
    let (table, extensions) = (&config.verifier, &config.metadata.rollfarm);
    let own_image = match config.separate() {
        true => image(dir, "tests", table.environment.as_ref())?,
        false => None,
    };
    let (files, mut command) = match own_image {
        // Such an image brings the tests with it.
        Some(_) => (Vec::new(), "chmod +x /tests/test.sh 2>/dev/null; /tests/test.sh".into()),
        None => script(dir, "tests", "test.sh")?
            .ok_or_else(|| Error::new(dir, "tests/test.sh is missing; add it"))?,
    };
    let mut env = config::Env::new();
    if let Some(environment) = &table.environment {
        env = variables("verifier.environment", &environment.env).map_err(refused)?;
        if !environment.workdir.is_empty() {
            let workdir = shlex::try_quote(&environment.workdir)
                .map_err(|_| refused("`verifier.environment.workdir` holds a NUL".into()))?;
            command = format!("cd {workdir} || exit; {command}");
        }
    }
    env.extend(variables("verifier", &table.env).map_err(refused)?);
    let (image, build) = own_image.unwrap_or_default();
    Ok(Verifier {
        check: Some(Check::Command(CommandCheck {
            command,
            reward: command_check::Reward::File.into(),
        })),
        files,
        timeout_seconds: seconds(table.timeout_sec),
        artifacts: config.artifacts().map_err(refused)?,
        on_failure: extensions.on_failure.as_ref().map(|setting| match *setting {
            config::OnFailure::Reward(reward) => OnFailure::FailureReward(reward),
            config::OnFailure::Mask(config::Mask::Mask) => OnFailure::MaskFailure(true),
        }),
        image,
        build,
        user: user(table.user.as_ref()),
        env,
        keep_services: extensions.keep_services,
        policy_user: extensions.policy_user.clone(),
        ..Verifier::default()
    })
}

fn solution(dir: &Path, config: &Config) -> Result<Option<Solution>, Error> {
    let Some((files, command)) = script(dir, "solution", "solve.sh")? else { return Ok(None) };
    let mut env = variables("solution", &config.solution.env)
        .map_err(|message| Error::new(&dir.join(CONFIG), message))?;
    env.entry("DEBIAN_FRONTEND".into()).or_insert("noninteractive".into());
    Ok(Some(Solution { answer: None, files, command, env }))
}

/// The files of the folder `name`, placed at `/name`, and the command that runs its script.
fn script(dir: &Path, name: &str, script: &str) -> Result<Option<(Vec<File>, String)>, Error> {
    if !dir.join(name).join(script).is_file() {
        return Ok(None);
    }
    let mut files = folder::read(dir, name, Use::Upload)?;
    let Some(File { kind: Some(Kind::Content(source)), mode, .. }) =
        files.iter_mut().find(|file| file.path == script)
    else {
        return Err(Error::new(dir, format_args!("{name}/{script} is excluded by .harborignore")));
    };
    *mode = 0o755;
    // A script that was saved on Windows would not start.
    if let Ok(text) = str::from_utf8(source) {
        let text = text.trim_start_matches('\u{feff}');
        let crlf = text.split('\n').next().is_some_and(|line| line.ends_with('\r'));
        *source = if crlf { text.replace("\r\n", "\n") } else { text.to_owned() }.into();
    }
    // Harbor starts it from bash, which runs a script with no `#!` itself.
    let shell = if source.starts_with(b"#!") { "" } else { "bash " };
    for file in &mut files {
        file.path = format!("/{name}/{}", file.path);
    }
    Ok(Some((files, format!("{shell}/{name}/{script}"))))
}

/// Benchmarks open with a comment that marks them for training-data filters. It is not for the policy.
fn without_canary(text: &str) -> String {
    let is_canary = |line: &&str| {
        let line = line.trim();
        (line.starts_with('#') || (line.starts_with("<!--") && line.ends_with("-->")))
            && line.to_ascii_lowercase().contains("canary")
    };
    let lines = text.lines().skip_while(is_canary).skip_while(|line| line.trim().is_empty());
    lines.flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests;
