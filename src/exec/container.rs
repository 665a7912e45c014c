//! Docker or Podman, whichever works.

use super::{Command, Environment, Mode, Runner, missing_tool};
use crate::linux;
use crate::model::secrets;
use anyhow::{Result, anyhow, bail};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Chooses the engine, in place of trying both. A `cache: false` node that uses an image finds it set.
pub const CHOICE: &str = "KILN_CONTAINER_ENGINE";

/// Runs inside the container. Not every image has bash.
const LAUNCHER: &str = r#"PATH=${KILN_PATH:+$KILN_PATH:}$PATH
unset KILN_PATH
if command -v bash >/dev/null; then exec bash -euo pipefail -c "$1" kiln; else exec sh -euc "$1" kiln; fi"#;

#[derive(Clone)]
pub struct ContainerEngine {
    base: Command,
    is_podman: bool,
    /// The caller is root in its containers.
    is_rootless: bool,
}

/// A script to run in a container. Every path is the same inside as outside.
pub struct Contained<'a> {
    pub image: &'a str,
    pub script: &'a str,
    pub folder: &'a Path,
    /// What is mounted at `folder`, read-only, if nothing else is.
    pub stand_in: Option<&'a PathBuf>,
    pub environment: &'a Environment,
    /// Variables that stay off the command line, and are taken from the caller.
    pub hidden: &'a [String],
    /// Each path, and whether it may be written to.
    pub mounts: &'a [(PathBuf, bool)],
    pub network: bool,
}

impl ContainerEngine {
    /// Found out once, by asking each engine whether it works.
    pub fn find() -> Result<&'static ContainerEngine> {
        static FOUND: OnceLock<Result<ContainerEngine, String>> = OnceLock::new();
        FOUND.get_or_init(Self::search).as_ref().map_err(|complaint| anyhow!("{complaint}"))
    }

    fn search() -> Result<ContainerEngine, String> {
        let chosen = std::env::var(CHOICE).ok().filter(|name| !name.is_empty());
        let mut complaints = Vec::new();
        for name in chosen.as_deref().map_or(vec!["docker", "podman"], |name| vec![name]) {
            let Ok(base) = Command::new(name, Environment::inherited(), Path::new("/")) else { continue };
            let Ok(answer) = linux::ask(std::process::Command::new(&base.program).arg("info")) else { continue };
            let [info, errors] = [&answer.stdout, &answer.stderr].map(|text| String::from_utf8_lossy(text));
            if answer.status.success() {
                let is_rootless = info.lines().any(|line| matches!(line.trim(), "rootless" | "rootless: true"));
                return Ok(ContainerEngine { base, is_podman: info.contains("buildahVersion"), is_rootless });
            }
            complaints.push(format!("{name}: {}", errors.lines().next().unwrap_or_default()));
        }
        Err(match complaints.is_empty() {
            true => missing_tool(chosen.as_deref().unwrap_or("podman")).to_string(),
            false => format!("no container engine works here ({})", complaints.join("; ")),
        })
    }

    /// The engine's program, for scripts that tag or push.
    pub fn program(&self) -> &Path {
        &self.base.program
    }

    fn command<const N: usize>(&self, arguments: [&str; N]) -> Command {
        self.base.clone().labelled(format!("{} {}", self.base.label, arguments[0])).args(arguments)
    }

    fn inspect(&self, runner: &Runner, image: &str, format: &str) -> Result<Option<String>> {
        let answer = runner.attempt(&self.command(["image", "inspect", "--format", format, image]))?;
        Ok(answer.ok().map(|text| String::from_utf8_lossy(&text).trim().to_owned()))
    }

    pub fn has(&self, runner: &Runner, image: &str) -> Result<bool> {
        Ok(self.inspect(runner, image, "{{.Id}}")?.is_some())
    }

    pub fn pull(&self, runner: &Runner, image: &str) -> Result<()> {
        runner.run(&self.command(["pull", image]), Mode::Free)
    }

    /// A name that always means this very image: `repository@digest`, or its id if no registry has it.
    pub fn exact_name(&self, runner: &Runner, image: &str) -> Result<String> {
        let answer = self
            .inspect(runner, image, "{{.Id}}{{range .RepoDigests}} {{.}}{{end}}")?
            .ok_or_else(|| anyhow!("there is no image {image}"))?;
        let mut names = answer.split(' ');
        let id = with_algorithm(names.next().unwrap_or_default());
        Ok(names.find(|name| !name.starts_with("localhost/")).map_or(id, str::to_owned))
    }

    /// Loads an `image` node's result, unless the engine has that image.
    pub fn load(&self, runner: &Runner, result: &Path) -> Result<String> {
        let id = fs_err::read_to_string(result.join("id"))?.trim().to_owned();
        if !self.has(runner, &id)?
            && let Err(errors) = runner.attempt(&self.command(["load", "--input"]).args([result.join("image.tar")]))?
        {
            bail!("cannot load the image into {}: {errors}", self.base.label);
        }
        Ok(id)
    }

    /// Builds `context` and writes `image.tar` and `id` to `result`.
    pub fn build(
        &self,
        runner: &Runner,
        (file, context): (&Path, &Path),
        arguments: &[(String, String)],
        network: bool,
        result: &Path,
    ) -> Result<()> {
        let id_file = result.join("id");
        // kiln has decided that this must run, and an engine's layer cache knows less than kiln does.
        let mut build = self.command(["build", "--no-cache", "--force-rm"]).args([
            Path::new("--file"),
            file,
            Path::new("--iidfile"),
            &id_file,
        ]);
        for (name, value) in arguments {
            build = match secrets::has_credentials(value) {
                true => build.env(name, value).args([format!("--build-arg={name}")]),
                false => build.args([format!("--build-arg={name}={value}")]),
            };
        }
        build = build.args((!network).then_some("--network=none"));
        // Either way, the proxies reach the build's commands, and neither the image nor its history.
        build = if self.is_podman {
            // Podman writes a random id into Docker's format, so that is used only for what the other cannot say.
            let instructions = fs_err::read_to_string(file)?.to_uppercase();
            let needs_docker_format = instructions
                .lines()
                .any(|line| matches!(line.split_whitespace().next(), Some("SHELL" | "HEALTHCHECK" | "ONBUILD")));
            let format = if needs_docker_format { "--format=docker" } else { "--format=oci" };
            build.args(["--timestamp=0", "--layers=false", format, &format!("--http-proxy={network}")])
        } else {
            let proxies = Environment::proxies()
                .map(|(name, _)| name)
                .filter(|name| network && !name.eq_ignore_ascii_case("socks_proxy"));
            build.env("SOURCE_DATE_EPOCH", "0").args(proxies.map(|name| format!("--build-arg={name}")))
        };
        runner.run(&build.args([context]), Mode::Free)?;
        let id = with_algorithm(fs_err::read_to_string(&id_file)?.trim());
        fs_err::write(&id_file, format!("{id}\n"))?;
        runner.run(&self.command(["save", "--output"]).args([result.join("image.tar")]).args([id]), Mode::Free)
    }

    pub fn run(&self, runner: &Runner, contained: &Contained) -> Result<()> {
        let name = format!(
            "kiln-{}-{}",
            std::process::id(),
            crate::workspace::Stamp::now() as u64 ^ contained as *const _ as u64
        );
        // In a rootless engine, root is the caller.
        let user = if self.is_rootless {
            "0:0".to_owned()
        } else {
            format!("{}:{}", rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw())
        };
        let mut run = self.command([
            "run",
            "--rm",
            "--pull=never",
            "--entrypoint=/bin/sh",
            "--security-opt=label=disable",
            "--name",
            &name,
            "--user",
            &user,
        ]);
        run = run
            .labelled("the script")
            .args([Path::new("--workdir"), contained.folder])
            .args((!contained.network).then_some("--network=none"));
        run = run.args(self.is_podman.then_some("--http-proxy=false"));
        run = run.args(
            contained.stand_in.map(|path| format!("--volume={}:{}:ro", path.display(), contained.folder.display())),
        );
        for (path, is_writable) in contained.mounts {
            run = run.args([format!("--volume={0}:{0}:{1}", path.display(), if *is_writable { "rw" } else { "ro" })]);
        }
        for (name, value) in &contained.environment.0 {
            let mut flag = OsString::from("--env=");
            flag.push(if name == "PATH" { "KILN_PATH".as_ref() } else { name.as_os_str() });
            if !contained.hidden.iter().any(|hidden| name == hidden.as_str())
                && !secrets::has_credentials(&value.to_string_lossy())
            {
                flag.extend(["=".as_ref(), value.as_os_str()]);
            } else {
                run.environment.set(name, value);
            }
            run = run.args([flag]);
        }
        let outcome = runner.run(&run.args([contained.image, "-c", LAUNCHER, "sh", contained.script]), Mode::Free);
        if outcome.is_err() {
            // Ending the client does not end the container. This must run even though the build is stopping.
            let mut remove = std::process::Command::new(&self.base.program);
            let _ = linux::ask(remove.args(["rm", "--force"]).args(self.is_podman.then_some("--time=0")).arg(name));
        }
        outcome
    }
}

fn with_algorithm(id: &str) -> String {
    format!("sha256:{}", id.trim_start_matches("sha256:"))
}
