//! What a parser must know of a tool: its parameters, and their types.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::BitOr,
    sync::Arc,
};

use serde_json::Value;

use crate::{JsonTypes, Schema, listed_values};

/// Each argument is looked up in every branch, so further ones are left out.
const MOST_BRANCHES: usize = 256;

/// By the tools' names.
pub type Signatures = HashMap<String, Arc<Signature>>;

/// The `properties` of the schema's root, and of each part that the root is composed of.
#[derive(Default)]
pub struct Signature {
    branches: Vec<HashMap<String, Parameter>>,
}

struct Parameter {
    types: JsonTypes,
    /// The only string that it may be. Such a parameter tells which branch a call is of.
    constant: Option<String>,
}

impl Signature {
    pub fn of(parameters: &Value) -> Self {
        let schema = Schema::new(parameters);
        let mut branches = Vec::new();
        let mut seen = HashSet::new();
        let mut pending = vec![parameters];
        while let Some(part) = pending.pop().filter(|_| branches.len() < MOST_BRANCHES) {
            if !part.is_object() || !seen.insert(part as *const Value) {
                continue;
            }
            if let Some(properties) = part["properties"].as_object() {
                let parameter = |(key, part): (&String, _)| {
                    (key.clone(), Parameter { types: schema.types(part), constant: constant(part) })
                };
                branches.push(properties.iter().map(parameter).collect());
            }
            pending.extend(schema.target(part));
            pending.extend([&part["then"], &part["else"]]);
            for keyword in ["allOf", "anyOf", "oneOf"] {
                pending.extend(part[keyword].as_array().into_iter().flatten());
            }
        }
        Self { branches }
    }

    /// Each parameter once, with the types that it has in any branch.
    pub fn parameters(&self) -> impl Iterator<Item = (&str, JsonTypes)> {
        let keys = BTreeSet::from_iter(self.branches.iter().flat_map(HashMap::keys));
        keys.into_iter().map(|key| (key.as_str(), self.types(key, &HashSet::new())))
    }

    /// About the memory that it takes.
    pub fn footprint(&self) -> usize {
        let bytes = |(key, own): (&String, &Parameter)| {
            2 * size_of::<(String, Parameter)>()
                + key.len()
                + own.constant.as_ref().map_or(0, String::len)
        };
        self.branches.iter().flatten().map(bytes).sum()
    }

    pub(crate) fn declares(&self, key: &str) -> bool {
        self.branches.iter().any(|branch| branch.contains_key(key))
    }

    /// The types that `key` has in the branches that are not `ruled_out`.
    pub(crate) fn types(&self, key: &str, ruled_out: &HashSet<usize>) -> JsonTypes {
        let in_branches = |keeps: &dyn Fn(usize) -> bool| {
            let branches = self.branches.iter().enumerate().filter(|(at, _)| keeps(*at));
            let each = branches.filter_map(|(_, branch)| Some(branch.get(key)?.types));
            each.filter(|&types| types != JsonTypes::ANY).reduce(BitOr::bitor)
        };
        let likely = in_branches(&|at| !ruled_out.contains(&at));
        likely.or_else(|| in_branches(&|_| true)).unwrap_or(JsonTypes::ANY)
    }

    /// The branches in which `key` must be another string than `value`.
    pub(crate) fn branches_against(&self, key: &str, value: &str) -> impl Iterator<Item = usize> {
        let differs = move |branch: &HashMap<String, Parameter>| {
            branch.get(key).and_then(|own| own.constant.as_ref()).is_some_and(|own| own != value)
        };
        self.branches
            .iter()
            .enumerate()
            .filter(move |(_, branch)| differs(branch))
            .map(|(at, _)| at)
    }
}

fn constant(part: &Value) -> Option<String> {
    let mut listed = listed_values(part);
    listed.next().filter(|_| listed.next().is_none())?.as_str().map(String::from)
}
