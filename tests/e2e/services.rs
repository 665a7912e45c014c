//! Real MinIO, nginx and buildbox-casd on loopback. Each ends with its test, and is reached through a relay.

use crate::harness::{Project, Started, eventually};
use crate::nginx;
use crate::relay::Relay;
use crate::servers::free_port;
use std::process::Stdio;
use std::time::Duration;

pub(crate) struct Service {
    pub(crate) relay: Relay,
    /// The project, with what it takes to use the service as its shared cache.
    pub(crate) project: Project,
    _process: Started,
}

fn start(project: &Project, port: u16, script: &str) -> (Relay, Started) {
    let mut command = project.command("bash");
    command.args(["-ec", &project.fill(script)]).current_dir(&project.root).stdout(Stdio::null()).stderr(Stdio::null());
    let mut process = Started::spawn(&mut command);
    eventually("the server to listen", || {
        assert!(!process.has_ended(), "this did not start: {script}");
        std::net::TcpStream::connect(("127.0.0.1", port)).ok()
    });
    (Relay::start(port, Duration::ZERO), process)
}

pub(crate) fn minio(project: &Project) -> Service {
    let port = free_port();
    let (relay, _process) = start(
        project,
        port,
        &format!(
            "mkdir -p minio/bucket
            export MINIO_UPDATE=off MINIO_BROWSER=off MINIO_CALLHOME_ENABLE=off MINIO_ROOT_USER=tester MINIO_ROOT_PASSWORD=minio-password
            exec minio server --quiet --address 127.0.0.1:{port} minio"
        ),
    );
    let health = format!("http://127.0.0.1:{port}/minio/health/cluster");
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    eventually("MinIO to be ready", || client.get(&health).send().ok()?.error_for_status().ok());
    project.write("../aws", "[default]\r\naws_access_key_id = tester\r\naws_secret_access_key = minio-password\r\n");
    let project = project
        .with("KILN_REMOTE_CACHE", "s3://bucket/some/folder")
        .with("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", relay.port))
        .with("AWS_SHARED_CREDENTIALS_FILE", "@ROOT@/aws");
    Service { relay, project, _process }
}

/// `server` is the inside of nginx's `server` block, after `listen ADDRESS`.
pub(crate) fn nginx_with(project: &Project, server: &str) -> Service {
    let port = free_port();
    project.write("../nginx/conf", &nginx::configuration("@ROOT@/nginx", port, server));
    let (relay, _process) = start(project, port, "exec /usr/sbin/nginx -e stderr -c @ROOT@/nginx/conf");
    Service { relay, project: project.clone(), _process }
}

/// Makes `@ROOT@/certificate` and `@ROOT@/key`, and returns what has nginx use them.
pub(crate) fn certificate(project: &Project) -> &'static str {
    project.sh("cd @ROOT@; openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out certificate -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
    "ssl_certificate @ROOT@/certificate; ssl_certificate_key @ROOT@/key;"
}

pub(crate) fn nginx(project: &Project) -> Service {
    project.write("../logins", "tester:{PLAIN}nginx-password\n");
    let server = format!("; {} auth_basic cache; auth_basic_user_file @ROOT@/logins;", nginx::cache_in("@ROOT@"));
    let service = nginx_with(project, &server);
    let url = format!("http://tester:nginx-password@127.0.0.1:{}/some/folder", service.relay.port);
    Service { project: project.with("KILN_REMOTE_CACHE", url), ..service }
}

pub(crate) fn buildbox(project: &Project) -> Service {
    let port = free_port();
    let (relay, _process) = start(
        project,
        port,
        &format!(
            "exec buildbox-casd --bind 127.0.0.1:{port} --jobs 2 --cache-failures=false --buildbox-run \"$(command -v buildbox-run)\" \\
              --runner-arg=--ro-bind-mount=/usr:/usr --runner-arg=--ro-bind-mount=/etc:/etc \\
              --runner-arg=--staging-mode=copy-or-link @ROOT@/buildbox"
        ),
    );
    Service { project: project.with("KILN_REMOTE_CACHE", format!("grpc://127.0.0.1:{}", relay.port)), relay, _process }
}

/// A checkout at another path that shares only the server with this one.
pub(crate) fn fresh_runner(project: &Project) -> Project {
    let runner = project.second_checkout();
    runner.with("KILN_CACHE_DIR", runner.dir.with_file_name("cache").to_str().unwrap())
}
