//! Hands in for the members that nothing has dropped when the process exits: one whose pool is a
//! `static` or is kept by a task of smol's, and any at `process::exit`.

use std::{
    mem, process,
    sync::{Arc, Barrier, OnceLock, Weak, mpsc},
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use super::{driver, shared::Shared};
use crate::{
    member::Member,
    remote::{HAND_IN_TIMEOUT, Remote},
};

const TIME_TO_LOG: Duration = Duration::from_millis(100);

static MEMBERS: Mutex<Vec<(Weak<Shared>, Weak<Remote>)>> = Mutex::new(Vec::new());

/// The process that has the thread. A forked child has neither that nor members of its own.
static PROCESS: OnceLock<Option<u32>> = OnceLock::new();

/// The thread and the exit handler meet here twice: before the work, and after it.
static MEETING: Barrier = Barrier::new(2);

pub(super) fn hand_in_at_exit(shared: &Arc<Shared>, remote: &Arc<Remote>) {
    PROCESS.get_or_init(|| {
        // An exit handler has lost its thread-locals, which a logger needs, and in some versions of
        // Rust even `spawn`. So a thread waits from now on.
        let thread = thread::Builder::new().name("permit-pool-exit".into());
        thread.spawn(hand_in_when_told).ok()?;
        // SAFETY: the handler does not unwind or exit, and uses only statics that are never dropped.
        #[expect(unsafe_code)]
        let is_set = unsafe { libc::atexit(on_exit) } == 0;
        is_set.then(process::id)
    });
    let mut members = MEMBERS.lock();
    members.retain(|(shared, _)| shared.strong_count() > 0);
    members.push((Arc::downgrade(shared), Arc::downgrade(remote)));
}

extern "C" fn on_exit() {
    if PROCESS.get() == Some(&Some(process::id())) {
        MEETING.wait();
        MEETING.wait();
    }
}

/// All at once, so that a silent server costs one timeout.
fn hand_in_when_told() {
    MEETING.wait();
    let (working, all_done) = mpsc::channel::<()>();
    for (shared, remote) in mem::take(&mut *MEMBERS.lock()) {
        if let Some((shared, remote)) = shared.upgrade().zip(remote.upgrade()) {
            let working = working.clone();
            let _ = thread::Builder::new().spawn(move || {
                driver::stop(&shared, &remote, Member::hand_in_everything);
                drop(working);
            });
        }
    }
    drop(working);
    // Not a `join`: a logger may wait for a lock that the exiting thread holds.
    let _ = all_done.recv_timeout(HAND_IN_TIMEOUT + TIME_TO_LOG);
    MEETING.wait();
}
