//! Leaving the queue while another thread is frozen.

use core::{
    pin::Pin,
    task::{Context, Waker},
};
use std::boxed::Box;

use super::{Task, at_every_step, without_waiting};
use crate::{
    Priority, Semaphore,
    queue::{Request, Waiter},
};

fn queued(semaphore: &Semaphore) -> Pin<Box<Waiter<&Semaphore>>> {
    let request = Request {
        need: 1,
        priority: Priority::Normal,
        mark: (),
    };
    let mut waiter = Box::pin(Waiter::new(semaphore));
    let cx = &mut Context::from_waker(Waker::noop());
    assert!(waiter.as_mut().poll_acquire(request, cx).is_pending());
    waiter
}

#[test]
fn trying_to_cancel_never_waits_and_says_whether_the_waiter_has_left() {
    for added in [1, 2] {
        let mut seen = [false; 2];
        at_every_step(|step| {
            let semaphore = &Semaphore::new(0);
            let mut first = Task::start(semaphore.acquire()).unwrap();
            let mut second = queued(semaphore);
            let try_cancel = || second.as_mut().try_cancel();
            let ((), has_left) =
                without_waiting(step, || semaphore.add_permits(added), try_cancel)?;
            seen[usize::from(has_left)] = true;
            assert_eq!(second.is_waiting(), !has_left, "step {step}");
            assert!(second.as_mut().try_cancel(), "step {step}");
            assert!(first.settle().is_some(), "step {step}");
            assert_eq!(semaphore.available_permits(), added, "step {step}");
            Some(())
        });
        assert_eq!(seen, [true; 2]);
    }
}
