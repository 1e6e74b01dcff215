use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use crate::{Server, ports};

/// A faulty network in front of a [`Server`].
pub struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    target: u16,
    streams: Vec<TcpStream>,
    drops_everything: bool,
    drops_next_reply: bool,
    delay: Duration,
    closed: bool,
}

impl Proxy {
    pub fn new(server: &Server) -> Self {
        let listener = ports::listen().unwrap();
        let proxy = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::default(),
        };
        proxy.redirect(server);
        let state = proxy.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let mut locked = state.lock().unwrap();
                if locked.closed {
                    return;
                }
                let Ok(server) = TcpStream::connect(("127.0.0.1", locked.target)) else {
                    continue;
                };
                for (from, to, is_reply) in [(&client, &server, false), (&server, &client, true)] {
                    let [from, to] = [from, to].map(|stream| stream.try_clone().unwrap());
                    let state = state.clone();
                    thread::spawn(move || forward(from, to, is_reply, &state));
                }
                locked.streams.push(client);
            }
        });
        proxy
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Sends new connections to `server`.
    pub fn redirect(&self, server: &Server) {
        self.state.lock().unwrap().target = server.port();
    }

    /// Closes every connection.
    pub fn cut(&self) {
        for stream in self.state.lock().unwrap().streams.drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// A connection that has lost anything stays open and silent for good.
    pub fn drop_everything(&self, drops: bool) {
        self.state.lock().unwrap().drops_everything = drops;
    }

    /// Closes the connection in place of passing the next reply on.
    pub fn drop_next_reply(&self) {
        self.state.lock().unwrap().drops_next_reply = true;
    }

    pub fn delay_replies(&self, delay: Duration) {
        self.state.lock().unwrap().delay = delay;
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, is_reply: bool, state: &Mutex<State>) {
    let (mut buffer, mut silent) = (vec![0; 1 << 14], false);
    let _ = to.set_nodelay(true);
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let mut state = state.lock().unwrap();
        if is_reply && std::mem::take(&mut state.drops_next_reply) {
            break;
        }
        silent |= state.drops_everything;
        let delay = if is_reply {
            state.delay
        } else {
            Duration::ZERO
        };
        drop(state);
        thread::sleep(delay);
        if !silent && to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().closed = true;
        self.cut();
        // Wakes the thread that accepts, so that it sees the flag.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
