//! Why two builds did not share their results.

use super::report::{Lines, NodeReport, Report};
use indexmap::IndexMap;

/// For each node that differs, what differs in it. A node that differs only through its dependencies comes after
/// them, so the first entries are the causes.
pub fn compare(first: &Report, second: &Report) -> IndexMap<String, Vec<String>> {
    let mut found = IndexMap::new();
    for (name, ours) in &first.nodes {
        let differences = match second.nodes.get(name) {
            None => vec!["only the first build has it".to_owned()],
            Some(theirs) => between((first, ours), (second, theirs)),
        };
        found.extend((!differences.is_empty()).then(|| (name.clone(), differences)));
    }
    found.extend(
        second
            .nodes
            .keys()
            .filter(|name| !first.nodes.contains_key(*name))
            .map(|name| (name.clone(), vec!["only the second build has it".to_owned()])),
    );
    found
}

fn between((first, ours): (&Report, &NodeReport), (second, theirs): (&Report, &NodeReport)) -> Vec<String> {
    if ours.key.is_none() || theirs.key.is_none() {
        return if ours.key == theirs.key {
            Vec::new()
        } else {
            vec!["one build did not get as far as its key".to_owned()]
        };
    } else if ours.key != theirs.key {
        return changed(&ours.parts, &theirs.parts, true);
    }
    let host = |report: &Report, node: &NodeReport| {
        node.host.as_ref().and_then(|name| report.hosts.get(name)).cloned().unwrap_or_default()
    };
    // Runs that differ go on to use different files, so only what both looked at can be a cause.
    let mut differences =
        [changed(&host(first, ours), &host(second, theirs), false), changed(&ours.used, &theirs.used, false)].concat();
    if differences.is_empty() && ours.result != theirs.result {
        differences.push("the same key and files gave another result: its commands do not make the same bytes each time, or they hold the project's path".to_owned());
    }
    differences
}

fn changed(ours: &Lines, theirs: &Lines, with_one_sided: bool) -> Vec<String> {
    let shown = |value: Option<&String>| match value {
        None => "(none)".to_owned(),
        Some(value) if value.len() > 80 || value.trim_end().contains('\n') => {
            format!("(text {})", crate::model::Digest::of(value.as_bytes()).short())
        }
        Some(value) if value.is_empty() => "(set)".to_owned(),
        Some(value) => value.trim_end().to_owned(),
    };
    let labels: std::collections::BTreeSet<&String> = ours.keys().chain(theirs.keys()).collect();
    let pairs = labels.into_iter().map(|label| (label, ours.get(label), theirs.get(label)));
    let differing =
        pairs.filter(|(_, ours, theirs)| ours != theirs && (with_one_sided || (ours.is_some() && theirs.is_some())));
    differing.map(|(label, ours, theirs)| format!("{label}: {} -> {}", shown(ours), shown(theirs))).collect()
}
