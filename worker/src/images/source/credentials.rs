//! The credentials that `docker login` has saved: in Docker's config.json, or with a helper.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::fault::Fault;

const HELPER_TIMEOUT: Duration = Duration::from_secs(60);
/// Registries that hand out identity tokens take one as the password of this user.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Saved>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Saved {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
    registrytoken: String,
}

pub async fn find(registry: &str) -> Result<RegistryAuth, Fault> {
    let variable = |name| std::env::var_os(name).filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let folder = variable("DOCKER_CONFIG").or_else(|| Some(variable("HOME")?.join(".docker")));
    let Some(path) = folder.map(|folder| folder.join("config.json")) else {
        return Ok(RegistryAuth::Anonymous);
    };
    let found = async {
        match tokio::fs::read_to_string(&path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(RegistryAuth::Anonymous),
            text => look_up(&text?, registry).await,
        }
    };
    let failed = || format!("cannot get the credentials for {registry} from {}", path.display());
    found.await.with_context(failed).map_err(Fault::internal)
}

async fn look_up(text: &str, registry: &str) -> anyhow::Result<RegistryAuth> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let config: DockerConfig = serde_json::from_str(if text.is_empty() { "{}" } else { text })?;
    let saved = config.auths.iter().find(|(server, _)| is_for(server, registry));
    let helper = config.cred_helpers.iter().find(|(server, _)| is_for(server, registry));
    // A helper knows a registry by the text that `docker login` saved.
    let server = helper.map(|(server, _)| server).or(saved.map(|(server, _)| server));
    let helper = helper.map_or(&config.creds_store, |(_, helper)| helper);
    if !helper.is_empty() {
        let asked = ask_helper(helper, server.map_or(registry, String::as_str));
        let asked = tokio::time::timeout(HELPER_TIMEOUT, asked).await.context("it hangs").flatten();
        if let Some(saved) = asked.with_context(|| format!("docker-credential-{helper} failed"))? {
            return saved.decode();
        }
    }
    saved.map_or(Ok(RegistryAuth::Anonymous), |(_, saved)| saved.decode())
}

/// Old versions of Docker, and all of them for the default registry, save a URL.
fn is_for(server: &str, registry: &str) -> bool {
    let host = server.split_once("://").map_or(server, |(_, rest)| rest);
    let host = host.split_once('/').map_or(host, |(host, _)| host);
    let default =
        || format!("{host}/x/y").parse().map(|it: oci_client::Reference| it.registry() == registry);
    host == registry || (host.contains('.') && default().unwrap_or(false))
}

async fn ask_helper(helper: &str, server: &str) -> anyhow::Result<Option<Saved>> {
    ensure!(!helper.contains('/'), "a helper is named, not given by its path");
    let mut child = Command::new(format!("docker-credential-{helper}"))
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A helper that has already exited says why below.
        let _ = stdin.write_all(server.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    if output.status.success() {
        // The parser's own message could quote the secret.
        return serde_json::from_slice(&output.stdout).ok().context("its answer is not JSON");
    }
    let message = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if message.contains("credentials not found") {
        return Ok(None);
    }
    bail!("{}", message.trim())
}

impl Saved {
    fn decode(&self) -> anyhow::Result<RegistryAuth> {
        let basic = |user: &str, password: &str| RegistryAuth::Basic(user.into(), password.into());
        Ok(if !self.registrytoken.is_empty() {
            RegistryAuth::Bearer(self.registrytoken.clone())
        } else if !self.identitytoken.is_empty() {
            basic(TOKEN_USER, &self.identitytoken)
        } else if !self.auth.is_empty() {
            let pair =
                STANDARD.decode(self.auth.trim()).ok().and_then(|b| String::from_utf8(b).ok());
            let pair = pair.as_deref().and_then(|pair| pair.split_once(':'));
            let (user, password) = pair.context("`auth` is not user:password in base64")?;
            basic(user, password)
        } else if self.username == "<token>" {
            basic(TOKEN_USER, &self.password)
        } else if !self.username.is_empty() {
            basic(&self.username, &self.password)
        } else {
            RegistryAuth::Anonymous
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn credentials_go_only_to_the_registry_that_they_were_saved_for() {
        let config =
            "\u{feff}{\"auths\": {\"https://a.test:5000/v1/\": {\"auth\": \"dTpwOnE=\"}}}\r\n";
        let found = look_up(config, "a.test:5000").await.unwrap();
        assert_eq!(found, RegistryAuth::Basic("u".into(), "p:q".into()));
        for other in ["a.test", "a.test:500", "b.a.test:5000"] {
            assert_eq!(look_up(config, other).await.unwrap(), RegistryAuth::Anonymous);
        }
    }

    #[test]
    fn the_default_registry_is_known_by_the_url_that_docker_saves() {
        let default: oci_client::Reference = "x".parse().unwrap();
        let saved = format!("https://{}/v1/", default.resolve_registry());
        assert!(is_for(&saved, default.registry()));
        assert!(!is_for("intranet", default.registry()));
    }
}
