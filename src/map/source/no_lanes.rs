//! Stands in for `lanes/` without `std`. No pool has keys there, so this type has no value.

use core::{convert::Infallible, marker::PhantomData, pin::Pin, task::Context};

use super::{Input, Next, Situation, SourceProgress};
use crate::pool::{JobAlarm, JobGuard, JobOptions, PoolHandle};

pub(super) struct Lanes<P, T, L>(Infallible, PhantomData<(P, T, L)>);

/// Defines methods that cannot be called.
macro_rules! unreachable_methods {
    ($(fn $name:ident($($argument:ty),*) $(-> $output:ty)?;)*) => {
        $(pub(super) fn $name(&self $(, _: $argument)*) $(-> $output)? {
            match self.0 {}
        })*
    };
}

impl<P: PoolHandle, T, L> Lanes<P, T, L> {
    pub(super) fn new(_: &JobGuard<P>, _: Situation) -> Self {
        unreachable!("no pool has keys")
    }

    unreachable_methods! {
        fn inputs() -> usize;
        fn is_empty() -> bool;
        fn has_lanes() -> bool;
        fn wants_input() -> bool;
        fn take_keyless() -> Option<Input<T, L>>;
        fn poll(&mut Option<Next<T, L>>, &mut JobGuard<P>, Situation) -> SourceProgress;
        fn withdraw(bool);
        fn pop_withdrawn() -> Option<Next<T, L>>;
        fn remove_retry(usize, &JobOptions<P>) -> Option<Next<T, L>>;
        fn step_aside();
        fn resume();
        fn end_round(usize);
        fn park(Pin<&mut JobAlarm<P>>, &mut Context<'_>);
    }
}
