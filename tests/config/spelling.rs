//! Values as the environment, JSON and templates give them, also under `#[serde(flatten)]`.

use std::fmt::Debug;

use permit_pool::*;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::read;

#[derive(Deserialize)]
struct Flattened<T> {
    #[serde(flatten)]
    settings: T,
}

/// Reads `table` as it is, and flattened into another.
fn both_ways<T: DeserializeOwned>(table: &Value) -> [Result<T, String>; 2] {
    let text = table.to_string();
    let flattened = serde_json::from_str(&text).map(|it: Flattened<T>| it.settings);
    [serde_json::from_str(&text), flattened].map(|read| read.map_err(|error| error.to_string()))
}

/// A table of the stored file, which has every field.
fn stored(name: &str) -> Value {
    read::<Value>(include_str!("fixtures/format-1.toml"))[name].take()
}

/// The JSON pointer of each value in `table` that is not itself a table.
fn fields(table: &Value) -> Vec<String> {
    let Some(table) = table.as_object() else {
        return vec![String::new()];
    };
    let under = |(name, value)| {
        fields(value)
            .into_iter()
            .map(move |rest| format!("/{name}{rest}"))
    };
    table.iter().flat_map(under).collect()
}

fn with(table: &Value, field: &str, value: Value) -> Value {
    let mut table = table.clone();
    *table.pointer_mut(field).unwrap() = value;
    table
}

#[test]
fn text_and_whole_floats_are_read_as_the_clean_value() {
    let clean: PoolConfig =
        read("limit = 50\nlatency = true\nadaptive = { rule = 'aimd', floor = 2, ceiling = 64 }");
    for limit in [json!("50"), json!(50.0), json!(" 50.0\r"), json!("5_0")] {
        for latency in [
            json!("true"),
            json!("TRUE"),
            json!("on"),
            json!("yes"),
            json!(1),
        ] {
            let adaptive = json!({ "rule": "AIMD", "floor": "2", "ceiling": 64.0 });
            let table = json!({ "limit": limit, "latency": latency, "adaptive": adaptive });
            assert_eq!(both_ways(&table), [Ok(clean.clone()), Ok(clean.clone())]);
        }
    }
    for latency in ["false", "No", "off", "0"] {
        let table = json!({ "limit": 1, "latency": latency, "rate": null });
        assert_eq!(both_ways::<PoolConfig>(&table)[0], Ok(read("limit = 1")));
    }
}

fn assert_any_field_can_be_text<T: DeserializeOwned + Debug>(
    table: &Value,
    same: impl Fn(&T, &T) -> bool,
) {
    let clean = T::deserialize(table).unwrap();
    for field in fields(table) {
        let value = table.pointer(&field).unwrap();
        let text = value.as_str().map_or(value.to_string(), str::to_owned);
        let mut spellings = vec![json!(text), json!(format!(" {}\r\n", text.to_uppercase()))];
        spellings.extend(value.as_f64().map(Value::from));
        for spelling in spellings {
            for result in both_ways::<T>(&with(table, &field, spelling)) {
                assert!(
                    result.as_ref().is_ok_and(|it| same(it, &clean)),
                    "{field}: {result:?}"
                );
            }
        }
    }
}

#[test]
fn any_field_can_be_text() {
    assert_any_field_can_be_text::<KeyedPoolConfig>(&stored("pool"), PartialEq::eq);
    assert_any_field_can_be_text::<PerKey>(&stored("pool")["per_key"], PartialEq::eq);
    assert_any_field_can_be_text::<Retry>(&stored("retry"), |a, b| {
        format!("{a:?}") == format!("{b:?}")
    });
}

fn assert_any_bad_value_names_its_field<T: DeserializeOwned + Debug>(table: &Value) {
    for field in fields(table) {
        for bad in [
            json!("n/a"),
            json!(1.5),
            json!(""),
            json!(-1),
            json!(1e30),
            json!([1]),
            json!({}),
        ] {
            for result in both_ways::<T>(&with(table, &field, bad)) {
                let error = result.unwrap_err();
                let path = error.rsplit_once("`: ").map_or("", |(path, _)| path);
                // `format` is checked as soon as it is read, when its table's name is not known.
                let names = field.replace("/per_key/format", "format");
                assert!(
                    names.split('/').all(|name| path.contains(name)),
                    "{field}: {error}"
                );
            }
        }
    }
}

#[test]
fn any_bad_value_names_its_field() {
    assert_any_bad_value_names_its_field::<KeyedPoolConfig>(&stored("pool"));
    assert_any_bad_value_names_its_field::<PerKey>(&stored("pool")["per_key"]);
    assert_any_bad_value_names_its_field::<Retry>(&stored("retry"));
}

#[test]
#[rustfmt::skip]
fn a_bad_value_is_quoted_with_what_it_should_be() {
    for (field, value, expected) in [
        ("/limit", json!("n/a"), r#"`limit`: it must be a whole number, but is "n/a""#),
        ("/limit", json!(1.5), r#"`limit`: it must be a whole number, but is "1.5""#),
        // One in some countries, and a thousand in others.
        ("/limit", json!("1.000"), r#"`limit`: it must be a whole number, but is "1.000""#),
        ("/limit", json!("1,000"), r#"`limit`: it must be a whole number, but is "1,000""#),
        ("/shares/low", json!("65536"), "`shares`: `low`: it must be at most 65535, but is 65536"),
        ("/latency", json!("n/a"), r#"`latency`: it must be true or false, but is "n/a""#),
    ] {
        for result in both_ways::<KeyedPoolConfig>(&with(&stored("pool"), field, value)) {
            let error = result.unwrap_err();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
