use std::{
    error::Error,
    fmt::Debug,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
};

use futures_util::future::FusedFuture;
use permit_pool::*;
use static_assertions::{assert_impl_all, assert_not_impl_any};

use crate::support::*;

const MAX: usize = Semaphore::MAX_PERMITS;

assert_impl_all!(Semaphore: Send, Sync, Unpin, Debug, UnwindSafe, RefUnwindSafe);
assert_impl_all!(SemaphorePermit<'static>: Send, Sync, Unpin, Debug);
assert_impl_all!(OwnedSemaphorePermit: Send, Sync, Unpin, Debug);
assert_impl_all!(Acquire<'static>: Send, Sync, Debug, FusedFuture);
assert_impl_all!(AcquireOwned: Send, Sync, Debug, FusedFuture);
assert_impl_all!(AcquireError: Send, Sync, Error);
assert_impl_all!(TryAcquireError: Send, Sync, Error, Eq);
// A queued node must not move.
assert_not_impl_any!(Acquire<'static>: Unpin);
assert_not_impl_any!(AcquireOwned: Unpin);

/// One text, compiled against both crates.
macro_rules! as_with_tokio {
    ($name:ident, $($from:tt)*) => {
        #[test]
        fn $name() {
            use $($from)*::{Semaphore, TryAcquireError};

            assert_eq!(Semaphore::MAX_PERMITS, usize::MAX >> 3);
            let semaphore = Arc::new(Semaphore::const_new(10));
            let mut three = now(semaphore.acquire_many(3)).unwrap();
            three.merge(now(semaphore.acquire()).unwrap());
            assert!(three.split(5).is_none());
            three.split(1).unwrap().forget();
            assert_eq!((three.num_permits(), semaphore.available_permits()), (3, 6));

            let mut owned = semaphore.clone().try_acquire_many_owned(2).unwrap();
            owned.merge(now(semaphore.clone().acquire_owned()).unwrap());
            owned.merge(now(semaphore.clone().acquire_many_owned(1)).unwrap());
            owned.merge(semaphore.clone().try_acquire_owned().unwrap());
            assert!(owned.split(6).is_none());
            owned.split(2).unwrap().forget();
            assert!(Arc::ptr_eq(owned.semaphore(), &semaphore));
            assert_eq!((owned.num_permits(), semaphore.available_permits()), (3, 1));

            assert_eq!(semaphore.try_acquire_many(2).unwrap_err(), TryAcquireError::NoPermits);
            assert_eq!(semaphore.forget_permits(5), 1);
            assert_eq!(semaphore.forget_permits(5), 0);
            semaphore.add_permits(2);
            assert!(!semaphore.is_closed());
            semaphore.close();
            assert!(semaphore.is_closed());
            assert_eq!(semaphore.try_acquire().unwrap_err(), TryAcquireError::Closed);
            assert_eq!(semaphore.try_acquire_many(0).unwrap_err(), TryAcquireError::Closed);
            assert!(now(semaphore.acquire_many(0)).is_err());
            drop((three, owned));
            assert_eq!(semaphore.available_permits(), 8);
        }
    };
}
as_with_tokio!(a_program_for_tokio_works_with_tokio, tokio::sync);
as_with_tokio!(
    a_program_for_tokio_works_with_one_changed_import,
    permit_pool
);

#[test]
fn blocking_forms_take_what_they_ask_for() {
    let semaphore = Arc::new(Semaphore::new(7));
    let one = semaphore.blocking_acquire().unwrap();
    let two = semaphore.blocking_acquire_many(2).unwrap();
    let _owned = semaphore.clone().blocking_acquire_owned().unwrap();
    let _three = semaphore.clone().blocking_acquire_many_owned(3).unwrap();
    assert_eq!(
        (
            one.num_permits(),
            two.num_permits(),
            semaphore.available_permits()
        ),
        (1, 2, 0)
    );
    assert!(std::ptr::eq(one.semaphore(), &*semaphore));
}

#[test]
fn the_acquire_future_is_small() {
    assert!(size_of::<Acquire<'_>>() <= 80 && size_of::<AcquireOwned>() <= 80);
}

#[test]
fn counts_out_of_range_are_refused_by_name_and_change_nothing() {
    let too_many = format!(
        "a number of permits must be from 0 to {MAX}, but is {}",
        MAX + 1
    );
    assert_eq!(panic_message(|| Semaphore::new(MAX + 1)), too_many);
    let semaphore = Semaphore::new(5);
    assert_eq!(panic_message(|| semaphore.add_permits(MAX + 1)), too_many);
    assert_eq!(
        panic_message(|| semaphore.reduce_permits(MAX + 1)),
        too_many
    );
    let message = panic_message(|| semaphore.add_permits(MAX - 4));
    assert_eq!(
        message,
        format!(
            "adding {} permits with 5 free exceeds MAX_PERMITS ({MAX})",
            MAX - 4
        )
    );
    assert_eq!(semaphore.available_permits(), 5);
    semaphore.add_permits(MAX - 5);
    assert_eq!(semaphore.available_permits(), MAX);
}

#[test]
fn a_release_past_the_maximum_panics_and_wraps_nothing() {
    let semaphore = Semaphore::new(MAX);
    let permit = semaphore.try_acquire().unwrap();
    semaphore.add_permits(1);
    assert!(panic_message(|| drop(permit)).starts_with("releasing 1 permits"));
    assert_eq!(semaphore.available_permits(), MAX);
}

#[test]
fn a_debt_too_deep_is_refused_and_the_rest_can_be_repaid() {
    let semaphore = Semaphore::new(0);
    (0..3).for_each(|_| semaphore.reduce_permits(MAX));
    assert!(panic_message(|| semaphore.reduce_permits(1)).starts_with("removing 1 permits"));
    (0..3).for_each(|_| semaphore.add_permits(MAX));
    semaphore.add_permits(1);
    assert_eq!(semaphore.available_permits(), 1);
}

#[test]
fn permits_of_two_semaphores_do_not_merge_and_are_not_lost() {
    let (a, b) = (Semaphore::new(1), Semaphore::new(1));
    let mut permit = a.try_acquire().unwrap();
    assert!(
        panic_message(|| permit.merge(b.try_acquire().unwrap())).contains("different semaphores")
    );
    drop(permit);
    assert_eq!((a.available_permits(), b.available_permits()), (1, 1));
}

#[test]
fn a_small_permit_can_merge_the_largest() {
    let (semaphore, large) = (Semaphore::new(MAX), (MAX / 2).min(u32::MAX as usize));
    let mut permit = semaphore.try_acquire().unwrap();
    permit.merge(semaphore.try_acquire_many(large as u32).unwrap());
    permit.merge(semaphore.try_acquire_many(large as u32).unwrap());
    assert_eq!(permit.num_permits(), 1 + 2 * large);
}

#[test]
fn a_borrowing_acquire_is_terminated_once_it_has_its_permit() {
    let semaphore = Semaphore::new(0);
    let mut task = Task::waiting(semaphore.acquire());
    assert!(!task.future.is_terminated());
    semaphore.add_permits(1);
    assert!(task.finish().is_ok() && task.future.is_terminated());
}

#[test]
fn closed_survives_every_other_call() {
    let calls: [fn(&Semaphore); 7] = [
        |s| s.add_permits(3),
        |s| s.reduce_permits(9),
        |s| _ = s.forget_permits(2),
        |s| s.close(),
        |s| drop(s.try_acquire()),
        |s| drop(now(s.acquire_many(4))),
        |s| drop(s.acquire()),
    ];
    for (first, second) in calls.iter().flat_map(|a| calls.iter().map(move |b| (a, b))) {
        let semaphore = Semaphore::new(3);
        let held = semaphore.try_acquire().unwrap();
        semaphore.close();
        first(&semaphore);
        drop(held);
        second(&semaphore);
        assert_eq!(
            semaphore.try_acquire().unwrap_err(),
            TryAcquireError::Closed
        );
        assert!(now(semaphore.acquire()).is_err());
    }
}

#[test]
fn debug_and_display_say_what_matters() {
    let semaphore = Arc::new(Semaphore::new(1));
    let permit = semaphore.try_acquire().unwrap();
    let shown = "Semaphore { available_permits: 0, closed: false }";
    assert_eq!(
        format!("{permit:?}"),
        format!("SemaphorePermit {{ semaphore: {shown}, permits: 1 }}")
    );
    let mut task = Task::waiting(semaphore.clone().acquire_owned());
    assert_eq!(
        format!("{:?}", task.future),
        "AcquireOwned { permits: 1, priority: Normal, waiting: true }"
    );
    assert!(!task.future.is_terminated());
    semaphore.close();
    assert_eq!(
        task.finish().unwrap_err().to_string(),
        "the semaphore is closed"
    );
    assert!(task.future.is_terminated());
    assert_eq!(
        TryAcquireError::NoPermits.to_string(),
        "the semaphore has too few free permits"
    );
}
