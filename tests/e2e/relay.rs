//! Stands between a client and a server on loopback, to count, delay or cut what passes. The benchmarks use it too.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

pub(crate) struct Relay {
    pub(crate) port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Bytes towards the server, and from it.
    moved: [AtomicU64; 2],
    connections: Mutex<Vec<TcpStream>>,
    is_stopped: AtomicBool,
}

impl Relay {
    pub(crate) fn start(server: u16, round_trip: Duration) -> Relay {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Relay { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        let shared = relay.shared.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.is_stopped.load(Ordering::SeqCst)) {
                let Ok(server) = TcpStream::connect(("127.0.0.1", server)) else { continue };
                for (direction, (from, to)) in [(&client, &server), (&server, &client)].into_iter().enumerate() {
                    pass_on(
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        round_trip / 2,
                        shared.clone(),
                        direction,
                    );
                }
                shared.connections.lock().unwrap().push(client);
            }
        });
        relay
    }

    /// The bytes sent and received by clients since the last call.
    pub(crate) fn moved(&self) -> [u64; 2] {
        self.shared.moved.each_ref().map(|count| count.swap(0, Ordering::SeqCst))
    }

    pub(crate) fn cut(&self) {
        self.shared.connections.lock().unwrap().drain(..).for_each(|client| _ = client.shutdown(Shutdown::Both));
    }
}

fn pass_on(mut from: TcpStream, mut to: TcpStream, delay: Duration, shared: Arc<Shared>, direction: usize) {
    let (sender, pieces) = mpsc::channel::<(Instant, Vec<u8>)>();
    let _ = to.set_nodelay(true);
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            shared.moved[direction].fetch_add(count as u64, Ordering::SeqCst);
            let _ = sender.send((Instant::now() + delay, buffer[..count].to_vec()));
        }
    });
    std::thread::spawn(move || {
        let _ = pieces.iter().try_for_each(|(due, piece)| {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&piece)
        });
        let _ = to.shutdown(Shutdown::Both);
    });
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
        self.cut();
    }
}
