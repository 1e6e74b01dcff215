//! A pool with a rate in WebAssembly, where the standard library has no clock and no threads.
//! `smoke.mjs` supplies the time, runs the event loop and checks what comes back.

use std::{
    cell::RefCell,
    pin::Pin,
    sync::Arc,
    task::{Context, Wake, Waker},
    time::Duration,
};

use permit_pool::{
    Pool, Quota, Semaphore,
    clock::{Clock, ManualClock, Timer},
};

#[link(wasm_import_module = "host")]
unsafe extern "C" {
    /// Asks for a call of `poll`.
    safe fn wake();
    safe fn started(job: u32, at_ms: u32);
    safe fn finished(output: u32);
}

struct HostWaker;

impl Wake for HostWaker {
    fn wake(self: Arc<Self>) {
        wake();
    }
}

thread_local! {
    static CLOCK: ManualClock = ManualClock::new();
    static WAKER: Waker = Arc::new(HostWaker).into();
    static TASK: RefCell<Pin<Box<dyn Future<Output = ()>>>> = RefCell::new(Box::pin(run()));
}

/// Four jobs, two at once and ten started a second. The last two also share a semaphore.
async fn run() {
    let clock = &CLOCK.with(ManualClock::clone);
    let pool = Pool::builder(2)
        .clock(clock.clone())
        .rate(Quota::per_second(10))
        .build();
    let printer = &Semaphore::new(1);

    let outputs = pool.map(
        [(0, 450), (1, 250), (2, 300), (3, 10)],
        |(job, millis)| async move {
            let _permit = printer.acquire_many(job / 2).await.unwrap();
            started(job, clock.now().as_millis() as u32);
            clock
                .sleep_until(clock.now() + Duration::from_millis(millis))
                .await;
            job * job
        },
    );
    for output in outputs.await {
        finished(output.unwrap());
    }
}

/// Moves the clock on.
#[unsafe(no_mangle)] // SAFETY: no other symbol has this name.
extern "C" fn advance(millis: u32) {
    CLOCK.with(|clock| clock.advance(Duration::from_millis(millis.into())));
}

/// Polls the task, and returns whether it has finished.
#[unsafe(no_mangle)] // SAFETY: no other symbol has this name.
extern "C" fn poll() -> bool {
    let waker = WAKER.with(Waker::clone);
    TASK.with_borrow_mut(|task| task.as_mut().poll(&mut Context::from_waker(&waker)))
        .is_ready()
}
