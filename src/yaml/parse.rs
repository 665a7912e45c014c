//! Reads YAML text into a [`Yaml`] tree.
//!
//! serde_yaml turns `3.10` into a number unless it is asked for text, and one cannot ask before knowing that a
//! scalar comes. So a first pass learns the shape, and a second fetches the scalars that the first got as numbers.

use super::{Data, Mistake, Pair, Spot, Yaml};
use crate::model::Map;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use std::fmt;

const DEEPEST: usize = 64;
/// Limits on what aliases may expand to.
const MOST_VALUES: u32 = 4_000_000;
const MOST_TEXT: usize = 256 << 20;

pub(super) fn parse(text: &str, file: u32) -> Result<Yaml, ParseError> {
    let mut reading = Reading { file, ..Reading::default() };
    let mut root = Shape { reading: &mut reading, depth: 0 }.deserialize(serde_yaml::Deserializer::from_str(text))?;
    if reading.has_typed_scalars && !root.is_blank() {
        Fill(&mut root).deserialize(serde_yaml::Deserializer::from_str(text))?;
    }
    merge(&mut root).map_err(ParseError::Meaning)?;
    Ok(root)
}

/// The byte offset of a value, found by reading up to it again.
pub(super) fn offset_of(text: &str, spot: Spot) -> usize {
    let mut reading = Reading { stop_at: Some(spot.ordinal), ..Reading::default() };
    let stopped = Shape { reading: &mut reading, depth: 0 }.deserialize(serde_yaml::Deserializer::from_str(text));
    stopped.err().map_or(0, |error| error_offset(text, &error))
}

pub(super) fn error_offset(text: &str, error: &serde_yaml::Error) -> usize {
    let Some(place) = error.location() else { return 0 };
    let line_start: usize = text.split_inclusive('\n').take(place.line() - 1).map(str::len).sum();
    line_start + text[line_start..].chars().take(place.column() - 1).map(char::len_utf8).sum::<usize>()
}

pub(super) enum ParseError {
    Syntax(serde_yaml::Error),
    Meaning(Mistake),
}

impl From<serde_yaml::Error> for ParseError {
    fn from(error: serde_yaml::Error) -> Self {
        ParseError::Syntax(error)
    }
}

#[derive(Default)]
struct Reading {
    file: u32,
    values: u32,
    text_bytes: usize,
    has_typed_scalars: bool,
    stop_at: Option<u32>,
}

struct Shape<'a> {
    reading: &'a mut Reading,
    depth: usize,
}

struct Key<'a>(Shape<'a>);

impl Shape<'_> {
    fn count<E: de::Error>(&mut self, text_bytes: usize) -> Result<Spot, E> {
        let reading = &mut *self.reading;
        let spot = Spot { file: reading.file, ordinal: reading.values };
        reading.values += 1;
        reading.text_bytes += text_bytes;
        if reading.stop_at == Some(spot.ordinal) {
            Err(E::custom("here"))
        } else if self.depth > DEEPEST {
            Err(E::custom(format!("values are nested more than {DEEPEST} deep")))
        } else if reading.values > MOST_VALUES || reading.text_bytes > MOST_TEXT {
            Err(E::custom(format!(
                "with its aliases expanded the file has more than {MOST_VALUES} values or {} MiB of text",
                MOST_TEXT >> 20
            )))
        } else {
            Ok(spot)
        }
    }

    fn inner(&mut self) -> Shape<'_> {
        Shape { reading: self.reading, depth: self.depth + 1 }
    }

    fn typed<E: de::Error>(self) -> Result<Yaml, E> {
        self.reading.has_typed_scalars = true;
        self.visit_str("")
    }
}

impl<'de> DeserializeSeed<'de> for Shape<'_> {
    type Value = Yaml;
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Yaml, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = Yaml;
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Yaml, D::Error> {
        deserializer.deserialize_str(self.0)
    }
}

macro_rules! typed_scalars {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E: de::Error>(self $(, _: $type)?) -> Result<Yaml, E> {
            self.typed()
        }
    )*};
}

impl<'de> Visitor<'de> for Shape<'_> {
    type Value = Yaml;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text as a key")
    }

    typed_scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_i128(i128),
        visit_u128(u128),
        visit_f64(f64),
        visit_unit(),
        visit_none()
    );

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<Yaml, E> {
        Ok(Yaml { at: self.count(text.len())?, data: Data::Text(text.to_owned()) })
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, _: A) -> Result<Yaml, A::Error> {
        Err(de::Error::custom("a value that starts with `!` must be in quotes"))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut access: A) -> Result<Yaml, A::Error> {
        let at = self.count(0)?;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.inner())? {
            items.push(item);
        }
        Ok(Yaml { at, data: Data::List(items) })
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut access: A) -> Result<Yaml, A::Error> {
        let at = self.count(0)?;
        let mut pairs = Vec::new();
        while let Some(key) = access.next_key_seed(Key(self.inner()))? {
            let Data::Text(text) = key.data else { unreachable!("keys are read as text") };
            pairs.push(Pair { key: text, at: key.at, value: access.next_value_seed(self.inner())? });
        }
        Ok(Yaml { at, data: Data::Map(pairs) })
    }
}

/// The second pass, guided by the tree of the first.
struct Fill<'a>(&'a mut Yaml);

impl<'de> DeserializeSeed<'de> for Fill<'_> {
    type Value = ();
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match &mut self.0.data {
            Data::Text(text) if text.is_empty() => {
                serde::Deserialize::deserialize(deserializer).map(|written| *text = written)
            }
            Data::List(_) | Data::Map(_) => deserializer.deserialize_any(self),
            _ => deserializer.deserialize_ignored_any(IgnoredAny).map(drop),
        }
    }
}

impl<'de> Visitor<'de> for Fill<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("what the first pass found")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<(), A::Error> {
        let Data::List(items) = &mut self.0.data else { unreachable!("both passes read one text") };
        items.iter_mut().try_for_each(|item| access.next_element_seed(Fill(item)).map(drop))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<(), A::Error> {
        let Data::Map(pairs) = &mut self.0.data else { unreachable!("both passes read one text") };
        pairs.iter_mut().try_for_each(|pair| {
            access.next_entry_seed(std::marker::PhantomData::<IgnoredAny>, Fill(&mut pair.value)).map(drop)
        })
    }
}

/// Refuses duplicate keys, and applies `<<` merges.
fn merge(yaml: &mut Yaml) -> Result<(), Mistake> {
    let pairs = match &mut yaml.data {
        Data::List(items) => return items.iter_mut().try_for_each(merge),
        Data::Map(pairs) => pairs,
        _ => return Ok(()),
    };
    let mut seen: Map<&str, Spot> = Map::default();
    for pair in pairs.iter() {
        if let Some(first) = seen.insert(&pair.key, pair.at) {
            return Err(Mistake::new(pair.at, format!("the key `{}` is given twice", pair.key))
                .first_at(first)
                .help("remove or rename one of them"));
        }
    }
    pairs.iter_mut().try_for_each(|pair| merge(&mut pair.value))?;
    let Some(position) = pairs.iter().position(|pair| pair.key == "<<") else { return Ok(()) };
    let merged = pairs.remove(position).value;
    let mut keys: crate::model::Set<String> = pairs.iter().map(|pair| pair.key.clone()).collect();
    for map in merged.items() {
        pairs.extend(map.pairs("what `<<` merges")?.iter().filter(|pair| keys.insert(pair.key.clone())).cloned());
    }
    Ok(())
}
