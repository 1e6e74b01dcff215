//! The kinds of value that several tables have.

use core::{fmt, hash::Hash, marker::PhantomData, time::Duration};
use std::{collections::HashMap, format, string::String, vec::Vec};

use serde::{Deserialize, Deserializer, de};

/// The latest format. A file that names none is of format 1, for ever.
const FORMAT: u64 = 1;

/// A format that this release reads.
#[derive(Default, Deserialize)]
#[serde(try_from = "u64")]
pub(super) struct Format;

impl TryFrom<u64> for Format {
    type Error = String;

    fn try_from(format: u64) -> Result<Self, String> {
        match format {
            FORMAT => Ok(Self),
            _ => Err(format!(
                "`format` is {format}, but this release of permit-pool reads only format {FORMAT}"
            )),
        }
    }
}

/// Puts a field's name before an error, since not every file format's parser does.
pub(super) fn at<T>(field: &str, result: Result<T, impl fmt::Display>) -> Result<T, String> {
    result.map_err(|error| format!("`{field}`: {error}"))
}

/// A duration that is yet to be parsed, so that an error can name its field.
pub(super) struct DurationText(String);

impl DurationText {
    pub(super) fn parse(&self, field: &str) -> Result<Duration, String> {
        at(field, parse_duration(self.0.trim()))
    }
}

/// Spelled as a quota's period is, but always with a number.
fn parse_duration(text: &str) -> Result<Duration, String> {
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

impl<'de> Deserialize<'de> for DurationText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(DurationVisitor)
    }
}

struct DurationVisitor;

impl de::Visitor<'_> for DurationVisitor {
    type Value = DurationText;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a duration with its unit, such as "250ms" or "1min 30s""#)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<DurationText, E> {
        Ok(DurationText(text.into()))
    }
}

/// A table whose names the user chooses. serde's own maps let the last of two equal names win.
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
