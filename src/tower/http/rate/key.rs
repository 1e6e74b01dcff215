//! How the rate layer gets a key from a request.

use http::Request;

use crate::tower::BoxError;

/// The closure that was passed to [`RateLayer::new`](super::RateLayer::new), or the
/// [`ClientAddress`](crate::tower::ClientAddress) of `by_client`. Sealed.
pub trait KeyOf<B>: SealedKey<B> {
    /// What the limiter is asked about.
    type Key;

    /// It fails only for want of a peer.
    #[doc(hidden)]
    fn key_of(&self, request: &Request<B>) -> Result<Self::Key, BoxError>;
}

pub trait SealedKey<B> {}

impl<B, F: Fn(&Request<B>) -> K, K> SealedKey<B> for F {}

impl<B, F: Fn(&Request<B>) -> K, K> KeyOf<B> for F {
    type Key = K;

    #[inline]
    fn key_of(&self, request: &Request<B>) -> Result<K, BoxError> {
        Ok(self(request))
    }
}
