//! Servers on loopback that end with their test.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) target: String,
    pub(crate) headers: String,
    pub(crate) body: Vec<u8>,
}

pub(crate) enum Reply {
    Body(Vec<u8>),
    Json(serde_json::Value),
    Status(u16),
    /// Promises all of it, and sends half.
    Truncated(Vec<u8>),
    /// Never answers.
    Silence,
}

/// An HTTP server that can misbehave.
pub(crate) struct Mock {
    pub(crate) address: String,
    pub(crate) requests: Arc<Mutex<Vec<Request>>>,
    is_stopped: Arc<AtomicBool>,
}

impl Mock {
    pub(crate) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Mock {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Mock {
            address: listener.local_addr().unwrap().to_string(),
            requests: Arc::default(),
            is_stopped: Arc::default(),
        };
        let (requests, is_stopped, answer) = (mock.requests.clone(), mock.is_stopped.clone(), Arc::new(answer));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !is_stopped.load(Ordering::SeqCst)) {
                let (requests, answer) = (requests.clone(), answer.clone());
                std::thread::spawn(move || serve(stream, &requests, &*answer));
            }
        });
        mock
    }

    pub(crate) fn count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

fn serve(mut stream: TcpStream, requests: &Mutex<Vec<Request>>, answer: &dyn Fn(&Request) -> Reply) -> Option<()> {
    let mut reader = BufReader::new(stream.try_clone().ok()?);
    let head: Vec<String> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head.first()?.split(' ').map(str::to_owned);
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut request = Request {
        method: words.next()?,
        target: words.next()?,
        headers: head.join("\n"),
        body: vec![0; length.unwrap_or(0)],
    };
    reader.read_exact(&mut request.body).ok()?;
    requests.lock().unwrap().push(request.clone());
    let reply = answer(&request);
    let kind = if matches!(reply, Reply::Json(_)) { "Content-Type: application/json\r\n" } else { "" };
    let (status, length, body) = match reply {
        Reply::Json(value) => (200, value.to_string().len(), value.to_string().into()),
        Reply::Body(body) => (200, body.len(), body),
        Reply::Status(status) => (status, 0, Vec::new()),
        Reply::Truncated(body) => (200, body.len(), body[..body.len() / 2].to_vec()),
        Reply::Silence => return reader.read_to_end(&mut Vec::new()).ok().map(drop),
    };
    let challenge = if status == 401 { "WWW-Authenticate: Basic realm=\"test\"\r\n" } else { "" };
    write!(stream, "HTTP/1.1 {status} Mock\r\nContent-Length: {length}\r\n{kind}{challenge}Connection: close\r\n\r\n")
        .ok()?;
    stream.write_all(if request.method == "HEAD" { &[] } else { &body }).ok()
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(&self.address);
    }
}

/// A port that nothing listens on, for now.
pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
