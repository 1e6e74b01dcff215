//! The kinds of value that several tables have.

use core::{fmt, hash::Hash, marker::PhantomData, time::Duration};
use std::{collections::HashMap, format, string::String, vec::Vec};

use serde::{Deserialize, Deserializer, de};

use super::scalar::Scalar;

/// The latest format. A file that names none is of format 1, for ever.
const FORMAT: u64 = 1;

/// A format that this release reads.
#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Scalar")]
pub(super) struct Format;

impl TryFrom<Scalar> for Format {
    type Error = String;

    fn try_from(format: Scalar) -> Result<Self, String> {
        match format.read("format", number)? {
            FORMAT => Ok(Self),
            format => Err(format!(
                "`format` is {format}, but this release of permit-pool reads only format {FORMAT}"
            )),
        }
    }
}

/// Puts a field's name before an error, since not every file format's parser does.
pub(super) fn at<T>(field: &str, result: Result<T, impl fmt::Display>) -> Result<T, String> {
    result.map_err(|error| format!("`{field}`: {error}"))
}

/// A whole number, for an unsigned `T`. "1.000" is refused, as in some countries it is a thousand.
pub(super) fn number<T: TryFrom<i128>>(text: &str) -> Result<T, String> {
    let whole = text.strip_suffix(".0").or(text.strip_suffix(".00"));
    let Ok(number) = whole.unwrap_or(text).replace('_', "").parse::<i128>() else {
        return Err(format!("it must be a whole number, but is {text:?}"));
    };
    let max = u128::MAX >> (128 - 8 * size_of::<T>());
    T::try_from(number).map_err(|_| match number {
        ..0 => format!("it must not be negative, but is {number}"),
        _ => format!("it must be at most {max}, but is {number}"),
    })
}

pub(super) fn flag(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(format!("it must be true or false, but is {text:?}")),
    }
}

/// Lets a field say "none", which differs from its absence where it would be inherited.
pub(super) fn or_none<T, E>(
    parse: impl Fn(&str) -> Result<T, E>,
) -> impl Fn(&str) -> Result<Option<T>, E> {
    move |text| match text.eq_ignore_ascii_case("none") {
        true => Ok(None),
        false => parse(text).map(Some),
    }
}

/// Spelled as a quota's period is, but always with a number.
pub(super) fn duration(text: &str) -> Result<Duration, String> {
    if text.eq_ignore_ascii_case("forever") {
        return Ok(Duration::MAX);
    }
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit == "M")
    {
        return Err(r#""M" could be a minute or a month; write "min" or "month""#.into());
    }
    let chars = text.chars().filter(|&c| c != '_');
    let chars = Vec::from_iter(chars.map(|c| c.to_ascii_lowercase()));
    let sum = crate::rate::sum_of_terms(&chars)
        .map_err(|cause| format!(r#"it is not a duration such as "250ms": {cause}"#))?;
    match sum {
        Duration::ZERO => {
            Err(r#"a duration must be above zero; for no bound, write "forever""#.into())
        }
        _ => Ok(sum),
    }
}

/// A table whose names the user chooses. serde's own maps let the last of two equal names win.
#[derive(Clone)]
pub(super) struct Named<K, V>(pub(super) HashMap<K, V>);

impl<'de, K, V> Deserialize<'de> for Named<K, V>
where
    K: Deserialize<'de> + Hash + Eq + fmt::Debug,
    V: Deserialize<'de>,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(NamedVisitor(PhantomData))
    }
}

struct NamedVisitor<K, V>(PhantomData<(K, V)>);

impl<'de, K, V> de::Visitor<'de> for NamedVisitor<K, V>
where
    K: Deserialize<'de> + Hash + Eq + fmt::Debug,
    V: Deserialize<'de>,
{
    type Value = Named<K, V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of names and their settings")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = HashMap::new();
        while let Some(name) = map.next_key::<K>()? {
            if entries.contains_key(&name) {
                return Err(de::Error::custom(format!("{name:?} is given twice")));
            }
            entries.insert(name, map.next_value()?);
        }
        Ok(Named(entries))
    }
}
