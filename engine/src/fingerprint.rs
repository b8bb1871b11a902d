use std::collections::BTreeMap;

/// Everything besides the request that a reply's bits depend on, field by field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub BTreeMap<String, String>);

impl Fingerprint {
    /// Names each field in which a peer differs, with both values.
    pub fn difference(&self, peer: &Self) -> Option<String> {
        let mut fields: Vec<_> = self.0.keys().chain(peer.0.keys()).collect();
        fields.sort();
        fields.dedup();
        let differences: Vec<_> = fields
            .into_iter()
            .filter(|&field| self.0.get(field) != peer.0.get(field))
            .map(|field| {
                let [here, there] =
                    [self, peer].map(|side| side.0.get(field).map_or("absent", |v| v));
                format!("{field} is {here} here and {there} on the peer")
            })
            .collect();
        (!differences.is_empty()).then(|| differences.join("; "))
    }
}
