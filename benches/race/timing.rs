//! Scratch folders, timed commands, and races in which the runners take turns.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub(crate) const KILN: &str = env!("CARGO_BIN_EXE_kiln");
pub(crate) const JOBS: usize = 2;

/// A folder for one tool's copy of the work. Its cache is the folder beside it, `../cache`.
pub(crate) struct Site {
    root: PathBuf,
    pub(crate) dir: PathBuf,
}

impl Site {
    pub(crate) fn new() -> Site {
        let root = tempfile::Builder::new().prefix("kiln-bench-").tempdir().unwrap().keep();
        std::fs::create_dir(root.join("project")).unwrap();
        Site { dir: root.join("project"), root }
    }

    pub(crate) fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        let path = self.dir.join(path);
        kilnwork::disk::with_parents(&path, || std::fs::write(&path, &text)).unwrap();
    }

    pub(crate) fn read(&self, path: &str) -> String {
        fs_err::read_to_string(self.dir.join(path)).unwrap()
    }

    /// Split as a shell would, and run without one.
    pub(crate) fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).unwrap();
        // Looked up now, so that no runner's time includes a search along PATH.
        let program =
            if words[0] == "kiln" { KILN.into() } else { locate(&words[0]).unwrap_or_else(|| words[0].clone().into()) };
        let mut command = Command::new(program);
        command
            .args(&words[1..])
            .env("KILN", KILN)
            .current_dir(&self.dir)
            .env("KILN_CACHE_DIR", self.root.join("cache"))
            .env("TURBO_TELEMETRY_DISABLED", "1");
        // cargo adds its own folders here, and every program that starts would search them.
        command.env_remove("LD_LIBRARY_PATH").stdin(Stdio::null());
        command
    }

    pub(crate) fn time(&self, line: &str) -> Duration {
        let log = std::fs::File::create(self.root.join("log")).unwrap();
        let mut command = self.command(line);
        command.stdout(log.try_clone().unwrap()).stderr(log);
        let began = Instant::now();
        let status = command.status().unwrap();
        let took = began.elapsed();
        assert!(status.success(), "{line} failed:\n{}", self.log());
        took
    }

    /// What the last timed command printed.
    pub(crate) fn log(&self) -> String {
        self.read("../log")
    }

    pub(crate) fn sh(&self, script: &str) -> String {
        let output = self.command("bash -euo pipefail -c").arg(script).output().unwrap();
        assert!(output.status.success(), "{script} failed:\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// Removes things, and lets the disk come to rest so that the next runner does not pay for it.
    pub(crate) fn wipe(&self, paths: &str) -> &Site {
        self.sh(&format!("chmod -Rf u+w {paths} || true; rm -rf {paths}; sync"));
        self
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if self.root.join("bazel/server").exists() {
            let _ = self.command(&format!("{BAZEL} shutdown")).output();
        }
        let _ = kilnwork::disk::remove(&self.root);
    }
}

pub(crate) const BAZEL: &str = "bazel --output_base=../bazel --nohome_rc";

/// A Bazel workspace that needs no network, with a disk cache.
pub(crate) fn bazel_workspace(site: &Site) {
    site.sh(&format!(
        "cp -R '{}/graphs/ovtf/bridge/op/third_party' .; echo third_party > .bazelignore",
        env!("CARGO_MANIFEST_DIR")
    ));
    site.write(
        "WORKSPACE",
        "[local_repository(name = name, path = 'third_party/' + name) for name in ['rules_cc', 'rules_java']]",
    );
    site.write(".bazelrc", format!("build --jobs={JOBS} --disk_cache={}/cache --show_result=0\n", site.root.display()));
}

pub(crate) fn locate(program: &str) -> Option<PathBuf> {
    kilnwork::exec::find_in(std::env::split_paths(&std::env::var_os("PATH")?), program)
}

/// A tar of a real project's sources, which `scripts/bench` gets.
pub(crate) fn real_source(name: &str) -> Option<PathBuf> {
    let found = std::env::var_os("KILN_BENCH_SOURCES")
        .map(|folder| Path::new(&folder).join(format!("{name}.tar")))
        .filter(|tar| tar.exists());
    found.or_else(|| {
        println!("Not measured: it needs the sources of {name}, which scripts/bench gets.");
        None
    })
}

pub(crate) fn shown(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds @ ..0.01 => format!("{:.2} ms", seconds * 1e3),
        seconds @ ..0.1 => format!("{:.1} ms", seconds * 1e3),
        seconds @ ..1.0 => format!("{:.0} ms", seconds * 1e3),
        seconds => format!("{seconds:.2} s"),
    }
}

pub(crate) fn heading() {
    println!("| work | kiln | others, and their time over kiln's |\n|---|---|---|");
}

/// Does its set-up, and returns how long the part that counts took.
pub(crate) type Turn<'a> = Option<&'a dyn Fn() -> Duration>;

/// Prints the medians of `rounds` turns each. kiln comes first.
pub(crate) fn race(work: &str, rounds: usize, runners: &[(&str, Turn)]) {
    let mut times = vec![Vec::new(); runners.len()];
    for _ in 0..rounds {
        runners.iter().zip(&mut times).for_each(|((_, turn), times)| times.extend(turn.map(|turn| turn())));
    }
    times.iter_mut().for_each(|times| times.sort());
    let median = |runner: usize| times[runner].get(rounds / 2).copied();
    let ours = median(0).unwrap();
    let theirs = runners.iter().enumerate().skip(1).map(|(runner, (name, _))| match median(runner) {
        Some(time) => format!("{name} {} ({:.2}×)", shown(time), time.div_duration_f64(ours)),
        None => format!("{name} is not installed"),
    });
    println!("| {work} | {} | {} |", shown(ours), theirs.collect::<Vec<_>>().join(", "));
}
