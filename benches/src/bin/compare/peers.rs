//! Each semaphore behind one trait, with nothing wrapped round its own future.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
};

pub trait Gate: Send + Sync + 'static {
    fn with_permits(permits: usize) -> Self;

    /// Dropping the output releases the permit.
    fn take(&self) -> impl Future<Output: Send> + Send;
}

macro_rules! gate {
    ($($alias:ident = $gate:ty, |$permits:ident| $new:expr, |$this:ident| $take:expr;)*) => {$(
        pub type $alias = $gate;

        impl Gate for $gate {
            fn with_permits($permits: usize) -> Self {
                $new
            }

            #[inline]
            fn take(&self) -> impl Future<Output: Send> + Send {
                let $this = self;
                $take
            }
        }
    )*};
}

gate! {
    Ours = permit_pool::Semaphore, |n| Self::new(n), |gate| gate.acquire();
    Released = released::Semaphore, |n| Self::new(n), |gate| gate.acquire();
    Tokio = tokio::sync::Semaphore, |n| Self::new(n), |gate| gate.acquire();
    AsyncLock = async_lock::Semaphore, |n| Self::new(n), |gate| gate.acquire();
    Asyncband = asyncband::semaphore::Semaphore, |n| Self::new(n), |gate| gate.acquire(1);
    Intrusive = futures_intrusive::sync::Semaphore, |n| Self::new(true, n), |gate| gate.acquire(1);
    Maitake = maitake_sync::Semaphore, |n| Self::new(n), |gate| gate.acquire(1);
    Saa = saa::Semaphore, |n| Self::with_permits(n), |gate| async {
        gate.acquire_async().await;
        scopeguard::guard(&*gate, |gate| _ = gate.release())
    };
}

/// Entrants that run `workload::<Gate>(arguments)`: ours, the four fair peers, async-lock, any
/// that follow, and the last release.
macro_rules! each_gate {
    ($workload:ident $arguments:tt $(, $more:expr)*) => {
        &[
            ("permit-pool", &|| $workload::<$crate::peers::Ours> $arguments),
            ("tokio", &|| $workload::<$crate::peers::Tokio> $arguments),
            ("asyncband", &|| $workload::<$crate::peers::Asyncband> $arguments),
            ("futures-intrusive", &|| $workload::<$crate::peers::Intrusive> $arguments),
            ("maitake-sync", &|| $workload::<$crate::peers::Maitake> $arguments),
            ("async-lock", &|| $workload::<$crate::peers::AsyncLock> $arguments),
            $($more,)*
            ($crate::race::RELEASE, &|| $workload::<$crate::peers::Released> $arguments),
        ]
    };
}
pub(crate) use each_gate;

#[inline]
pub fn poll<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[inline]
pub fn ready<F: Future>(future: Pin<&mut F>) -> F::Output {
    match poll(future) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("a future had to wait when it should not"),
    }
}
