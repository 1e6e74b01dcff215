//! Loopback ports that no other server or proxy of this process has had.
//!
//! A test that stops a server still calls its port, and must not reach another test's server there.

use std::{collections::BTreeSet, io, net::TcpListener, sync::Mutex};

static GIVEN_OUT: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());

pub(crate) fn listen() -> io::Result<TcpListener> {
    let mut given_out = GIVEN_OUT.lock().unwrap();
    // They stay bound until the end, so that the system offers none of them twice.
    let mut repeats = Vec::new();
    loop {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        if given_out.insert(listener.local_addr()?.port()) {
            return Ok(listener);
        }
        repeats.push(listener);
    }
}

pub fn free_port() -> io::Result<u16> {
    Ok(listen()?.local_addr()?.port())
}
