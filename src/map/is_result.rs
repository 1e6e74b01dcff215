//! The bound that `Map::fail_fast` puts on its jobs' output.

/// `Result`, and nothing else. Name it to pass on the bound of [`fail_fast`](crate::Map::fail_fast).
/// Sealed.
///
/// ```
/// use permit_pool::{Pool, job::IsResult};
///
/// async fn all<O: IsResult>(pool: &Pool, outputs: Vec<O>) -> Option<Vec<O::Value>> {
///     pool.map(outputs, std::future::ready).fail_fast().await.ok()?.ok()
/// }
/// assert_eq!(smol::block_on(all(&Pool::new(2), vec!["7".parse::<u8>()])), Some(vec![7]));
/// ```
///
/// ```compile_fail,E0277
/// struct Reply;
/// impl From<Reply> for Result<(), ()> {
///     fn from(_: Reply) -> Self { Ok(()) }
/// }
/// impl permit_pool::job::IsResult for Reply {
///     type Value = ();
///     type Error = ();
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`fail_fast` needs jobs that return a `Result`, and these return `{Self}`"
)]
// It has no method of its own, which a glob import would add to every `Result`.
pub trait IsResult:
    Sealed + Into<Result<<Self as IsResult>::Value, <Self as IsResult>::Error>>
{
    /// What an `Ok` holds.
    type Value;
    /// What an `Err` holds.
    type Error;
}

impl<U, E> IsResult for Result<U, E> {
    type Value = U;
    type Error = E;
}

pub trait Sealed {}
impl<U, E> Sealed for Result<U, E> {}
