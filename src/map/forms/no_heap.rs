//! Without a heap a map cannot be awaited, and has no `for_each`. This only has the compiler say so, and name the fix.

use core::{
    future::Ready,
    pin::Pin,
    task::{Context, Poll},
};

use crate::{map::Map, pool::PoolHandle};

/// Nothing implements it.
#[diagnostic::on_unimplemented(
    message = "to await a map, or to call its `for_each`, needs permit-pool's `alloc` feature and compare-and-swap",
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

// Without these, rustc finds `Iterator`'s methods, and says that a map is not an iterator.
#[doc(hidden)]
impl<P: PoolHandle, I, F, X, W, G, R, D> Map<P, I, F, X, W, G, R, D> {
    pub fn for_each<B>(self, _body: B) -> Ready<()>
    where
        P: HasHeap,
    {
        unreachable!("nothing implements `HasHeap`")
    }

    pub fn try_for_each<B, E>(self, _body: B) -> Ready<Result<(), E>>
    where
        P: HasHeap,
    {
        unreachable!("nothing implements `HasHeap`")
    }
}
