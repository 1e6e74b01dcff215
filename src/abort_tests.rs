//! The panics that must abort. Each test runs itself again in a child process.

use core::task::{Context, Waker};
use std::{
    boxed::Box, env, os::unix::process::ExitStatusExt, process::Command, string::String, sync::Arc,
    task::Wake, thread,
};

use crate::{
    Priority, Semaphore,
    queue::{Queue, Rules},
    sync::steps,
};

/// `scenario` must abort, after a panic with this `message`.
fn assert_aborts(message: &str, scenario: fn()) {
    const IS_CHILD: &str = "PERMIT_POOL_ABORT_TEST";
    const SIGABRT: i32 = 6;
    if env::var_os(IS_CHILD).is_some() {
        return scenario();
    }
    let test = thread::current();
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", test.name().unwrap()])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&child.stderr);
    assert_eq!(child.status.signal(), Some(SIGABRT), "{said}");
    assert!(said.contains(message), "{said}");
}

fn queue(semaphore: &Semaphore, waker: &Waker) -> impl Sized {
    let mut waiter = Box::pin(semaphore.acquire());
    assert!(
        waiter
            .as_mut()
            .poll(&mut Context::from_waker(waker))
            .is_pending()
    );
    waiter
}

/// Rules that make this call while the lists are open.
struct EachRound(fn());

impl Rules for EachRound {
    type Mark = ();
    type State = ();
    type Standby = crate::sync::Present;
    type Reminders = crate::sync::Absent;

    fn refresh(&self, (): &mut (), _: impl Fn(Priority) -> bool) -> bool {
        self.0();
        false
    }
}

#[test]
fn a_drop_that_cannot_leave_the_queue_aborts() {
    assert_aborts("a waiter could not leave its queue", || {
        let semaphore = Semaphore::new(0);
        let waiter = queue(&semaphore, Waker::noop());
        steps::before_each(|| panic!("a bug"), || drop(waiter));
    });
}

#[test]
fn a_panic_while_the_lists_are_open_aborts() {
    assert_aborts("a bug in the rules", || {
        Queue::with_rules(0, EachRound(|| panic!("a bug in the rules")), ()).submit()
    });
}

#[test]
fn a_waker_that_panics_for_a_permit_dropped_by_an_earlier_panic_aborts() {
    struct Panics;

    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("the second");
        }
    }

    assert_aborts("the second", || {
        let (semaphore, waker) = (Semaphore::new(1), Arc::new(Panics).into());
        let permit = semaphore.try_acquire().unwrap();
        let _waiter = queue(&semaphore, &waker);
        // Declared after the waiter, so that it is dropped first.
        let _permit = permit;
        panic!("the first");
    });
}
