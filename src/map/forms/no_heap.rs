//! Without a heap a map cannot be awaited. This only has the compiler say so, and name the fix.

use core::{
    pin::Pin,
    task::{Context, Poll},
};

use crate::{map::Map, pool::PoolHandle};

/// Nothing implements it.
#[diagnostic::on_unimplemented(
    message = "an awaited map makes a `Vec`, which needs permit-pool's `alloc` feature and compare-and-swap",
    label = "this needs a heap",
    note = "without one, use `.for_each_inline::<N>(async |result| ..).await`, or the stream `.inline::<N>()`"
)]
pub trait HasHeap {}

// Not `IntoFuture`: with that trait's blanket impl there would be two that fail, and rustc then blames neither.
#[doc(hidden)]
impl<P: PoolHandle + HasHeap, I, F, X, W, G, R, D> Future for Map<P, I, F, X, W, G, R, D> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        unreachable!("nothing implements `HasHeap`")
    }
}
