//! The pipeline's JSON Schema, made from the types that decode it.

use super::link::HostSettings;
use super::node::Common;
use super::params::Declaration;
use crate::kinds::KINDS;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

pub fn schema() -> Value {
    let mut generator = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
    let text = |about: &str| json!({"type": "string", "description": about});
    let names = |about: &str| json!({"type": "array", "items": {"type": "string"}, "description": about});
    let map =
        |about: &str, values: Value| json!({"type": "object", "additionalProperties": values, "description": about});
    let fields = |required: &[&str], properties: Value| json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});

    let mut node = generator.subschema_for::<Common>().to_value()["properties"].take();
    let naming = [
        ("deps", names("Results that it uses, first listed first")),
        ("source", text("The tree that it works on: a node, or a folder such as ./src")),
        ("carries", names("Results that go wherever this one goes")),
        ("container", text("An `image` node or an image's name, to run the script in")),
        ("when", json!({"type": "boolean", "description": "A condition. A node that is off drops out of `deps`"})),
        ("matrix", map("Axes. There is one instance for each combination of their values", names("The values"))),
    ];
    naming.into_iter().for_each(|(name, schema)| node[name] = schema);
    for kind in KINDS {
        node[kind.name] = (kind.schema)(&mut generator).to_value();
        node[kind.name]["description"] = kind.about.into();
    }
    let include = fields(
        &["file"],
        json!({"file": text("A path from this file"), "params": map("Values for its params", json!(true)), "prefix": text("Put before its nodes' names")}),
    );
    let check = fields(
        &["require", "message"],
        json!({"require": {"type": "boolean"}, "message": text("What to say if it does not hold")}),
    );
    let mut schema = fields(
        &[],
        json!({
            "version": {"enum": [1, "1"]},
            "nodes": map("Each makes one folder, out/NAME", fields(&[], node)),
            "params": map("Values that the caller can set with -D", generator.subschema_for::<Declaration>().to_value()),
            "vars": map("Values derived from params", json!(true)),
            "checks": {"type": "array", "items": check, "description": "Conditions on the params"},
            "include": {"type": "array", "items": include, "description": "Files whose nodes join the graph"},
            "env": map("Variables for every node that runs commands", json!({"type": "string"})),
            "default": names("What a bare `kiln build` builds"),
            "cache": text("The cache's folder, from the project"),
            "host": generator.subschema_for::<HostSettings>(),
            "mirrors": map("URL prefixes, and what to fetch in their place", json!({"type": "string"})),
        }),
    );
    loosen_parts(&mut schema);
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "kiln pipeline".into();
    schema
}

fn loosen_parts(schema: &mut Value) {
    if schema["additionalProperties"] == false {
        schema["patternProperties"] = json!({"^(x-|<<$)": true});
    }
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        match key.as_str() {
            "properties" => {
                value.as_object_mut().into_iter().flat_map(|properties| properties.values_mut()).for_each(loosen)
            }
            "items" | "additionalProperties" => loosen(value),
            _ => {}
        }
    }
}

/// The types say what a value means. This adds the other ways to write one, as an editor's YAML reader sees them.
fn loosen(schema: &mut Value) {
    let Some(object) = schema.as_object_mut() else { return };
    let description = object.remove("description");
    object.retain(|key, _| !matches!(key.as_str(), "default" | "format"));
    let kind =
        schema["type"].as_array().map_or(&schema["type"], |kinds| &kinds[0]).as_str().unwrap_or_default().to_owned();
    if kind == "array" && schema["items"]["properties"].is_object() {
        schema["items"]["properties"]["when"] = json!({"type": "boolean", "description": "A condition on this item"});
    }
    loosen_parts(schema);
    let (scalar, expression) =
        (json!({"type": ["string", "number", "boolean", "null"]}), json!({"type": "string", "pattern": "\\$\\{\\{"}));
    let strict = schema.take();
    *schema = match kind.as_str() {
        _ if strict.get("enum").is_some() => json!({"anyOf": [strict, expression]}),
        "string" => scalar,
        "boolean" => json!({"anyOf": [strict, {"enum": ["yes", "no", "on", "off", "ON", "OFF", 0, 1]}, expression]}),
        // One item can stand for the list, and a list in a list is spliced in.
        "array" => {
            json!({"anyOf": [{"type": "array", "items": {"anyOf": [strict["items"], {"type": "array"}]}}, strict["items"]]})
        }
        // A kind's main field can stand for the whole map.
        "object" if strict.get("properties").is_some() => {
            json!({"anyOf": [strict, scalar, {"type": "array", "items": scalar}]})
        }
        "" => strict,
        _ => json!({"anyOf": [strict, {"type": "null"}, expression]}),
    };
    description.into_iter().for_each(|description| schema["description"] = description);
}
