//! A relay in front of an HTTP server, which counts requests and bytes and can make the server seem far away.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

const BUFFER_BYTES: usize = 256 << 10;

/// What has passed through a proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub requests: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

#[derive(Default)]
struct Counters {
    requests: AtomicU64,
    sent_bytes: AtomicU64,
    received_bytes: AtomicU64,
}

/// It listens on the loopback address until the process ends.
pub struct Proxy {
    pub endpoint: String,
    counters: Arc<Counters>,
}

/// Copies one direction of a connection to its end, and tells `note` of each piece before it goes on.
fn pass(mut from: &TcpStream, mut to: &TcpStream, note: impl Fn(u64)) {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        note(length as u64);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

fn relay(client: &TcpStream, address: &str, delay: Duration, counters: &Counters) -> io::Result<()> {
    let server = &TcpStream::connect(address)?;
    client.set_nodelay(true).and_then(|()| server.set_nodelay(true))?;
    // Clients wait for each reply, so a request is whatever they send after one.
    let is_idle = AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(|| {
            pass(server, client, |bytes| {
                is_idle.store(true, Relaxed);
                counters.received_bytes.fetch_add(bytes, Relaxed);
            });
        });
        pass(client, server, |bytes| {
            counters.sent_bytes.fetch_add(bytes, Relaxed);
            if is_idle.swap(false, Relaxed) {
                counters.requests.fetch_add(1, Relaxed);
                thread::sleep(delay);
            }
        });
    });
    Ok(())
}

impl Proxy {
    /// Relays to `HOST:PORT`, and holds each request for `delay`.
    pub fn start(address: &str, delay: Duration) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Self { endpoint: format!("http://{}", listener.local_addr()?), counters: Arc::default() };
        let (address, counters) = (address.to_owned(), proxy.counters.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (address, counters) = (address.clone(), counters.clone());
                thread::spawn(move || relay(&client, &address, delay, &counters));
            }
        });
        Ok(proxy)
    }

    /// The traffic since the last call.
    pub fn take(&self) -> Traffic {
        let Counters { requests, sent_bytes, received_bytes } = &*self.counters;
        let [requests, sent_bytes, received_bytes] =
            [requests, sent_bytes, received_bytes].map(|it| it.swap(0, Relaxed));
        Traffic { requests, sent_bytes, received_bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_counts_each_exchange_on_a_connection() -> io::Result<()> {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Proxy::start(&server.local_addr()?.to_string(), Duration::ZERO)?;
        let mut near = TcpStream::connect(proxy.endpoint.trim_start_matches("http://"))?;
        let (mut far, _) = server.accept()?;
        for _ in 0..3 {
            for _ in 0..2 {
                near.write_all(b"half").and_then(|()| far.read_exact(&mut [0; 4]))?;
            }
            far.write_all(b"reply").and_then(|()| near.read_exact(&mut [0; 5]))?;
        }
        assert_eq!(proxy.take(), Traffic { requests: 3, sent_bytes: 24, received_bytes: 15 });
        assert_eq!(proxy.take(), Traffic::default());
        Ok(())
    }
}
