//! A project in a temporary folder, cut off from the machine's home, cache and environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

pub(crate) const KILN: &str = env!("CARGO_BIN_EXE_kiln");
pub(crate) const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The project is `ROOT/project`. In written text, `@ROOT@` stands for the root, which is outside the project.
#[derive(Clone)]
pub(crate) struct Project {
    temporary: Arc<Temporary>,
    pub(crate) root: PathBuf,
    pub(crate) dir: PathBuf,
    pub(crate) env: BTreeMap<String, OsString>,
}

struct Temporary(PathBuf, AtomicUsize);

impl Drop for Temporary {
    fn drop(&mut self) {
        if std::env::var_os("KEEP_TEST_FOLDERS").is_none() {
            let _ = kilnwork::disk::remove(&self.0);
        }
    }
}

impl Project {
    pub(crate) fn new(pipeline: &str) -> Project {
        let root = tempfile::Builder::new().prefix("kiln-test-").tempdir().unwrap().keep().canonicalize().unwrap();
        let mut path = root.join("bin").into_os_string();
        path.extend([":".into(), std::env::var_os("PATH").unwrap()]);
        let env = [("PATH", path), ("HOME", root.join("home").into()), ("KILN_CACHE_DIR", root.join("cache").into())];
        let env = env.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        let project =
            Project { temporary: Arc::new(Temporary(root.clone(), 0.into())), dir: root.join("project"), root, env };
        project.write(
            "../home/.gitconfig",
            "[user]\nname = Test\nemail = test@example.invalid\n[init]\ndefaultBranch = main\n",
        );
        project.write("kiln.yaml", pipeline);
        project
    }

    /// A copy of a folder of this repository, as the project.
    pub(crate) fn from_repository(folder: &str) -> Project {
        let project = Project::new("");
        project.copy_in(folder, ".");
        project
    }

    pub(crate) fn copy_in(&self, folder: &str, to: &str) {
        let leave_out = "--exclude=./out --exclude=./kiln.lock --exclude=./bridge.git";
        self.sh(&format!("mkdir -p '{to}'; tar -C '{REPOSITORY}/{folder}' {leave_out} -c . | tar -C '{to}' -x"));
    }

    pub(crate) fn with(&self, name: &str, value: impl AsRef<str>) -> Project {
        let mut project = self.clone();
        project.env.insert(name.to_owned(), self.fill(value.as_ref()).into());
        project
    }

    /// A copy without `out/`, at a longer path with a space in it, under another home, with the same cache.
    pub(crate) fn second_checkout(&self) -> Project {
        let number = self.temporary.1.fetch_add(1, Ordering::Relaxed);
        let mut copy = self.with("HOME", format!("@ROOT@/home-{number}"));
        copy.dir = self.root.join(format!("another place {number}/with a much longer name"));
        self.sh(&format!("mkdir -p '{0}'; tar --exclude=./out -c . | tar -C '{0}' -x", copy.dir.display()));
        copy
    }

    /// Another project under the same root.
    pub(crate) fn at(&self, path: &str) -> Project {
        Project { dir: self.path(path), ..self.clone() }
    }

    pub(crate) fn fill(&self, text: &str) -> String {
        text.replace("@ROOT@", self.root.to_str().unwrap())
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        path.strip_prefix("../").map_or_else(|| self.dir.join(path), |outside| self.root.join(outside))
    }

    pub(crate) fn write(&self, path: &str, text: &str) -> &Project {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), self.fill(text)).unwrap();
        self
    }

    /// Written by a child, so that no other test's fork can hold it open while it is run.
    pub(crate) fn write_program(&self, path: &str, text: &str) -> &Project {
        self.write("../program", text);
        self.sh(&format!("install -D '@ROOT@/program' '{}'", self.path(path).display()));
        self
    }

    #[track_caller]
    pub(crate) fn edit(&self, path: &str, old: &str, new: &str) -> &Project {
        let text = self.read(path);
        assert!(text.contains(old), "{path} does not hold {old:?}");
        self.write(path, &text.replacen(old, new, 1))
    }

    #[track_caller]
    pub(crate) fn read(&self, path: &str) -> String {
        fs_err::read_to_string(self.path(path)).unwrap()
    }

    pub(crate) fn exists(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    pub(crate) fn remove(&self, path: &str) -> &Project {
        kilnwork::disk::remove(&self.path(path)).unwrap();
        self
    }

    pub(crate) fn modified(&self, path: &str) -> std::time::SystemTime {
        self.path(path).metadata().unwrap().modified().unwrap()
    }

    pub(crate) fn inode(&self, path: &str) -> u64 {
        self.path(path).metadata().unwrap().ino()
    }

    /// Every path under a folder, with its content, exec bit or link target.
    pub(crate) fn tree(&self, folder: &str) -> BTreeMap<String, String> {
        let root = self.path(folder);
        let describe = |entry: walkdir::DirEntry| {
            let state = match entry.file_type() {
                kind if kind.is_dir() => "folder".to_owned(),
                kind if kind.is_symlink() => format!("-> {}", entry.path().read_link().unwrap().display()),
                _ => {
                    let mark = if entry.metadata().unwrap().permissions().mode() & 0o100 != 0 { "(x) " } else { "" };
                    format!("{mark}{}", String::from_utf8_lossy(&fs::read(entry.path()).unwrap()))
                }
            };
            (entry.path().strip_prefix(&root).unwrap().to_string_lossy().into_owned(), state)
        };
        walkdir::WalkDir::new(&root).min_depth(1).into_iter().map(Result::unwrap).map(describe).collect()
    }

    pub(crate) fn names(&self, folder: &str) -> Vec<String> {
        let mut names: Vec<String> = fs::read_dir(self.path(folder))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        names
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(&self.env)
            .current_dir(&self.dir)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    /// Runs a bash script in the project, in which `kiln` is the binary under test.
    pub(crate) fn try_sh(&self, script: &str) -> Run {
        let script = format!("kiln() {{ '{KILN}' \"$@\"; }}\n{}", self.fill(script));
        Run::of(self.command("bash").args(["-euo", "pipefail", "-c", &script]).output().unwrap(), None)
    }

    /// The script's standard output, trimmed.
    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        self.try_sh(script).exits(0).stdout.trim().to_owned()
    }

    /// `arguments` are split as a shell would. A build also writes its report.
    pub(crate) fn start(&self, arguments: &str) -> Started {
        let mut words = shlex::split(&self.fill(arguments)).unwrap();
        let report = (words[0] == "build")
            .then(|| self.root.join(format!("report-{}.json", self.temporary.1.fetch_add(1, Ordering::Relaxed))));
        words.extend(report.iter().map(|report| format!("--report={}", report.display())));
        Started { child: Some(self.command(KILN).args(words).spawn().unwrap()), report }
    }

    pub(crate) fn kiln(&self, arguments: &str) -> Run {
        self.start(arguments).finish()
    }

    #[track_caller]
    pub(crate) fn build(&self, arguments: &str) -> Run {
        self.kiln(&format!("build {arguments}")).exits(0)
    }

    #[track_caller]
    pub(crate) fn fails(&self, arguments: &str) -> Run {
        self.kiln(&format!("build {arguments}")).exits(1)
    }

    /// A pipe at `@ROOT@/NAME`. A node stops at `read < @ROOT@/NAME` until the test lets it go on.
    pub(crate) fn gate(&self, name: &str) -> Gate {
        self.sh(&format!("mkfifo @ROOT@/{name}"));
        Gate(self.root.join(name))
    }
}

pub(crate) struct Gate(PathBuf);

impl Gate {
    /// Waits for a node to arrive, does something meanwhile, and lets it go on.
    pub(crate) fn pass(&self, meanwhile: impl FnOnce()) {
        let mut pipe = self.await_arrival();
        meanwhile();
        let _ = pipe.write_all(b"\n");
    }

    /// The node waits for as long as the file is held.
    pub(crate) fn await_arrival(&self) -> fs::File {
        use std::os::unix::fs::OpenOptionsExt;
        eventually("a node to reach the gate", || {
            fs::File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&self.0).ok()
        })
    }
}

#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A zombie that nothing reaps counts as gone.
pub(crate) fn is_alive(pid: &str) -> bool {
    fs::read_to_string(Path::new("/proc").join(pid.trim()).join("stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// A process that ends with the test, if not before.
pub(crate) struct Started {
    pub(crate) child: Option<Child>,
    report: Option<PathBuf>,
}

impl Started {
    pub(crate) fn spawn(command: &mut Command) -> Started {
        Started { child: Some(command.spawn().unwrap()), report: None }
    }

    pub(crate) fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(self.child.as_ref().unwrap()), signal).unwrap();
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.as_mut().unwrap().try_wait().unwrap().is_some()
    }

    pub(crate) fn finish(mut self) -> Run {
        Run::of(self.child.take().unwrap().wait_with_output().unwrap(), self.report.take())
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

pub(crate) struct Run {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) report: serde_json::Value,
}

impl Run {
    fn of(output: Output, report: Option<PathBuf>) -> Run {
        let report = report.and_then(|path| serde_json::from_slice(&fs::read(path).ok()?).ok()).unwrap_or_default();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Run { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr), report }
    }

    #[track_caller]
    fn expect(self, condition: bool, what: String) -> Run {
        assert!(
            condition,
            "expected {what}\n--- status {:?}, standard output\n{}--- standard error\n{}",
            self.status, self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub(crate) fn exits(self, status: i32) -> Run {
        let is_so = self.status == Some(status);
        self.expect(is_so, format!("status {status}"))
    }

    /// On either stream.
    #[track_caller]
    pub(crate) fn says(self, text: &str) -> Run {
        let is_so = self.stderr.contains(text) || self.stdout.contains(text);
        self.expect(is_so, format!("it to say {text:?}"))
    }

    #[track_caller]
    pub(crate) fn omits(self, text: &str) -> Run {
        let is_so = !self.stderr.contains(text) && !self.stdout.contains(text);
        self.expect(is_so, format!("it not to say {text:?}"))
    }

    pub(crate) fn with_status(&self, status: &str) -> Vec<String> {
        let nodes = self.report["nodes"].as_object().unwrap_or_else(|| panic!("there is no report\n{}", self.stderr));
        let mut names: Vec<String> =
            nodes.iter().filter(|(_, node)| node["status"] == status).map(|(name, _)| name.clone()).collect();
        names.sort();
        names
    }

    /// Exactly these nodes ran. They are separated by spaces, in any order.
    #[track_caller]
    pub(crate) fn ran(self, nodes: &str) -> Run {
        let mut expected: Vec<&str> = nodes.split_whitespace().collect();
        expected.sort_unstable();
        let ran = self.with_status("ran");
        self.expect(ran == expected, format!("{expected:?} to run, not {ran:?}"))
    }

    pub(crate) fn field(&self, node: &str, field: &str) -> String {
        self.report["nodes"][node][field]
            .as_str()
            .unwrap_or_else(|| panic!("the report has no {field} for {node}"))
            .to_owned()
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {}{}", self.stdout, self.stderr))
    }
}
