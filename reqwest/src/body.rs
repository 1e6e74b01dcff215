//! A response's body, which holds its request's slot until it ends, fails or is dropped.
//!
//! A caller that sends many requests before it reads any would wait for slots that only it can free. So
//! a task watches each body. If nobody reads it, the task reads a small one to its end, and after the
//! stall timeout takes a large one's slot away.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use permit_pool::{Outcome, job::KeptSlot};
use reqwest::{Body, Response, ResponseBuilderExt};
use tokio::{
    task::AbortHandle,
    time::{Instant, sleep, timeout},
};

use crate::Hosts;

/// How often the watcher looks at a body.
const TICK: Duration = Duration::from_millis(250);
/// The watcher stops reading once it holds more bytes than this.
const READ_AHEAD: u64 = 1 << 20;

type Item = reqwest::Result<Frame<Bytes>>;

/// Returns `response` as it was, but for a body that holds `slot`.
pub(crate) fn hold(response: Response, slot: KeptSlot<Hosts>, stall_timeout: Duration) -> Response {
    // The conversion below drops the URL, and only a builder can make the extension that puts it back.
    let url = http::Response::builder()
        .url(response.url().clone())
        .body(());
    let (url, ()) = url.expect("an extension cannot fail").into_parts();
    let mut response = http::Response::<Body>::from(response);
    response.extensions_mut().extend(url.extensions);
    let hold = |source: Body| match source.is_end_stream() {
        true => source,
        false => Body::wrap(HeldBody::new(source, slot, stall_timeout)),
    };
    response.map(hold).into()
}

struct HeldBody {
    shared: Arc<Shared>,
    watcher: AbortHandle,
}

struct Shared(Mutex<State>);

struct State {
    /// Until it has ended or failed.
    source: Option<Body>,
    slot: Option<KeptSlot<Hosts>>,
    /// What the watcher has read, and the bytes of data in that.
    ahead: VecDeque<Item>,
    bytes_ahead: u64,
    last_polled: Instant,
    /// If the reader's last poll was `Pending`.
    reader: Option<Waker>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        // A source that panics leaves the rest whole, and the slot must still be given back.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let Some(source) = &mut self.source else {
            return Poll::Ready(None);
        };
        let item = ready!(Pin::new(&mut *source).poll_frame(cx));
        match &item {
            Some(Ok(_)) if !source.is_end_stream() => {}
            Some(Err(error)) if error.is_timeout() => self.end(Some(Outcome::Overload)),
            Some(Err(_)) => self.end(Some(Outcome::Failure)),
            _ => self.end(None),
        }
        Poll::Ready(item)
    }

    /// Lets go of the connection, and then of the slot. With no `outcome`, the head's counts.
    fn end(&mut self, outcome: Option<Outcome>) {
        self.source = None;
        if let Some((slot, outcome)) = self.slot.take().zip(outcome) {
            slot.finish(outcome);
        }
    }

    /// The source keeps one waker, so this stands back for a reader that is waiting.
    fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.reader.is_none() && self.bytes_ahead <= READ_AHEAD {
            let Some(item) = ready!(self.poll_source(cx)) else {
                break;
            };
            self.bytes_ahead += data_in(&item);
            self.ahead.push_back(item);
        }
        Poll::Ready(())
    }
}

fn data_in(item: &Item) -> u64 {
    let data = item.as_ref().ok().and_then(Frame::data_ref);
    data.map_or(0, |data| data.len() as u64)
}

async fn watch(shared: Arc<Shared>, stall_timeout: Duration) {
    loop {
        sleep(TICK).await;
        let (reader, idle_for) = match &mut *shared.lock() {
            State { slot: None, .. } => return,
            state => (state.reader.take(), state.last_polled.elapsed()),
        };
        if let Some(reader) = reader {
            // One that still waits for the server polls again. One whose read was cancelled does not.
            reader.wake();
        } else if idle_for >= stall_timeout {
            shared.lock().slot = None;
        } else if idle_for >= TICK {
            let _ = timeout(TICK, poll_fn(|cx| shared.lock().poll_ahead(cx))).await;
        }
    }
}

impl HeldBody {
    fn new(source: Body, slot: KeptSlot<Hosts>, stall_timeout: Duration) -> Self {
        let shared = Arc::new(Shared(Mutex::new(State {
            source: Some(source),
            slot: Some(slot),
            ahead: VecDeque::new(),
            bytes_ahead: 0,
            last_polled: Instant::now(),
            reader: None,
        })));
        let watcher = tokio::spawn(watch(shared.clone(), stall_timeout)).abort_handle();
        Self { shared, watcher }
    }
}

impl http_body::Body for HeldBody {
    type Data = Bytes;
    type Error = reqwest::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Item>> {
        let mut state = self.shared.lock();
        state.last_polled = Instant::now();
        let poll = match state.ahead.pop_front() {
            Some(item) => {
                state.bytes_ahead -= data_in(&item);
                Poll::Ready(Some(item))
            }
            None => state.poll_source(cx),
        };
        state.reader = poll.is_pending().then(|| cx.waker().clone());
        poll
    }

    fn is_end_stream(&self) -> bool {
        let state = self.shared.lock();
        state.source.is_none() && state.ahead.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        let state = self.shared.lock();
        let unread = (state.source.as_ref()).map_or(Some(0), |source| source.size_hint().exact());
        let left = unread.and_then(|unread| unread.checked_add(state.bytes_ahead));
        left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl Drop for HeldBody {
    fn drop(&mut self) {
        self.watcher.abort();
        // The watcher shares the state until its runtime gets round to dropping it.
        self.shared.lock().end(None);
    }
}
