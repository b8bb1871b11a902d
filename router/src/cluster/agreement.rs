//! Decides which workers belong together, so that one that has drifted gets no request.
//!
//! One fingerprint is in force. It stays so while any listed decode worker has it, even one that is
//! down, so a crash never moves traffic to other bits. An administrator moves it by removing,
//! draining or replacing the last of them.

use std::{collections::BTreeSet, sync::Arc};

use baton_proto::{Link, Role, WorkerStatus};

use super::Fingerprint;

/// A worker that has given its status at some time.
#[derive(Clone)]
pub struct Member {
    pub address: String,
    pub status: Arc<WorkerStatus>,
    pub answers: bool,
    /// An administrator has drained it through this router.
    pub is_retired: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Standing {
    #[default]
    Sound,
    /// It has this problem, and is used all the same.
    Impaired(String),
    /// It differs from the others in this, and is not used.
    Mismatched(String),
}

#[derive(Default)]
pub struct Agreement {
    in_force: Option<Fingerprint>,
    /// Until a request has been placed, the order in which workers came up counts for nothing.
    pub has_served: bool,
}

impl Agreement {
    /// The standing of each of `members`, which are in the order in which they were listed.
    pub fn judge(&mut self, members: &[Member]) -> Vec<Standing> {
        self.choose_fingerprint(members);
        let difference =
            |member: &Member| difference(&member.status.fingerprint, self.in_force.as_ref()?);
        let alike = |role| {
            let is_alike = |member: &&Member| {
                member.is(role) && member.answers && difference(member).is_none()
            };
            Vec::from_iter(members.iter().filter(is_alike))
        };
        let [prefills, decodes] = [Role::Prefill, Role::Decode].map(alike);
        let standing = |member: &Member| match difference(member) {
            Some(difference) if member.is(Role::Decode) => Standing::Mismatched(format!(
                "{difference}; to move the cluster to it, drain, remove or replace the other decode workers"
            )),
            Some(difference) => Standing::Mismatched(difference),
            None if member.is(Role::Decode) => of_decode(member, &decodes, &prefills),
            None => of_prefill(member, &decodes),
        };
        members.iter().map(standing).collect()
    }

    /// A fingerprint that a prefill worker shares comes first, then the commonest, then the
    /// earliest.
    fn choose_fingerprint(&mut self, members: &[Member]) {
        let candidates =
            members.iter().filter(|member| member.is(Role::Decode) && !member.is_retired);
        let candidates = candidates.map(|member| &member.status.fingerprint);
        if self.has_served && candidates.clone().any(|own| Some(own) == self.in_force.as_ref()) {
            return;
        }
        let support = |own: &&Fingerprint| {
            let has_prefill = members
                .iter()
                .any(|member| member.is(Role::Prefill) && member.status.fingerprint == **own);
            (has_prefill, candidates.clone().filter(|other| other == own).count())
        };
        let Some(chosen) = candidates.clone().rev().max_by_key(support) else { return };
        if let Some(change) =
            self.in_force.replace(chosen.clone()).and_then(|old| difference(chosen, &old))
        {
            tracing::warn!("new requests now go to workers of another fingerprint: {change}");
        }
    }
}

/// Two are equal if they would be judged alike.
impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        let judged = |Self { status, answers, is_retired, .. }: &Self| {
            (status.incarnation, status.draining, *answers, *is_retired)
        };
        judged(self) == judged(other)
            && self.status.links == other.status.links
            && self.status.fingerprint == other.status.fingerprint
    }
}

impl Member {
    fn is(&self, role: Role) -> bool {
        self.status.role() == role
    }

    /// How this decode worker's trial of `prefill` went, if it has made one.
    fn link(&self, prefill: &Member) -> Option<&Link> {
        self.status.link(&prefill.address, &prefill.status)
    }

    fn reaches(&self, prefill: &Member) -> bool {
        self.link(prefill).is_some_and(|link| link.problem.is_none())
    }
}

/// A decode worker that cannot be paired is still used if no other does better.
fn of_decode(own: &Member, decodes: &[&Member], prefills: &[&Member]) -> Standing {
    let failure = |prefill: &&Member| {
        Some(format!(
            "it gets no pages from {}: {}",
            prefill.status.id,
            own.link(prefill)?.problem.as_ref()?
        ))
    };
    let failures = Vec::from_iter(prefills.iter().filter_map(failure));
    let others =
        || decodes.iter().filter(|other| other.address != own.address && !other.status.draining);
    let is_outdone = others().any(|other| prefills.iter().any(|prefill| other.reaches(prefill)));
    let lacks_token = own.status.has_cluster_token == Some(false)
        && others().any(|other| other.status.has_cluster_token == Some(true));
    match failures.first() {
        _ if lacks_token => {
            Standing::Mismatched("the cluster token is missing: the others have one".into())
        }
        Some(first) if failures.len() == prefills.len() && is_outdone => {
            Standing::Mismatched(first.clone())
        }
        Some(first) => Standing::Impaired(first.clone()),
        None => Standing::Sound,
    }
}

fn of_prefill(own: &Member, decodes: &[&Member]) -> Standing {
    let failure = |decode: &&Member| {
        Some(format!(
            "{} gets no pages from it: {}",
            decode.status.id,
            decode.link(own)?.problem.as_ref()?
        ))
    };
    let failures = decodes.iter().map(failure).collect::<Option<Vec<_>>>();
    failures.and_then(|all| all.into_iter().next()).map_or(Standing::Sound, Standing::Mismatched)
}

/// Names each field in which a fingerprint differs, with both values.
fn difference(own: &Fingerprint, others: &Fingerprint) -> Option<String> {
    let fields = BTreeSet::from_iter(own.keys().chain(others.keys()));
    let differing = fields.into_iter().filter(|&field| own.get(field) != others.get(field));
    let describe = |field: &String| {
        let [own, others] =
            [own, others].map(|side| side.get(field).map_or("absent", String::as_str));
        format!("{field} is {own}, and the cluster's is {others}")
    };
    let described = Vec::from_iter(differing.map(describe));
    (!described.is_empty()).then(|| format!("its fingerprint differs: {}", described.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `links` has each prefill worker that it tried, and whether that worked.
    fn member(name: &str, weights: &str, links: &[(&str, bool)]) -> Member {
        let link = |&(address, works): &(&str, bool)| Link {
            address: address.into(),
            incarnation: 0,
            problem: (!works).then(|| "no route".into()),
        };
        let status = WorkerStatus {
            role: if name.starts_with('p') { Role::Prefill } else { Role::Decode }.into(),
            fingerprint: [("weights".into(), weights.into())].into(),
            links: links.iter().map(link).collect(),
            ..WorkerStatus::default()
        };
        Member { address: name.into(), status: status.into(), answers: true, is_retired: false }
    }

    /// A letter for each standing.
    fn judge(agreement: &mut Agreement, members: &[Member]) -> String {
        let letter = |standing: Standing| match standing {
            Standing::Sound => 's',
            Standing::Impaired(_) => 'i',
            Standing::Mismatched(_) => 'M',
        };
        agreement.judge(members).into_iter().map(letter).collect()
    }

    #[test]
    fn only_an_administrator_moves_a_cluster_that_has_served_to_another_fingerprint() {
        let agreement = &mut Agreement::default();
        let old = || member("d0", "old", &[]);
        let new = |name| member(name, "new", &[]);
        assert_eq!(judge(agreement, &[new("d1")]), "s");
        assert_eq!(judge(agreement, &[new("d1"), old(), member("p", "old", &[])]), "Mss");
        agreement.has_served = true;
        assert_eq!(judge(agreement, &[new("d1"), new("d2"), old(), new("p")]), "MMsM");
        assert_eq!(judge(agreement, &[new("d1"), Member { answers: false, ..old() }]), "Ms");
        assert_eq!(judge(agreement, &[new("d1"), Member { is_retired: true, ..old() }]), "sM");
        assert_eq!(judge(agreement, &[old(), new("d1")]), "Ms");
    }

    #[test]
    fn a_failed_link_is_blamed_on_the_worker_that_has_no_other() {
        let prefill = |name| member(name, "", &[]);
        let decode = |name, links: &[_]| member(name, "", links);
        let judge = |members: &[Member]| judge(&mut Agreement::default(), members);
        assert_eq!(
            judge(&[prefill("p"), decode("d0", &[("p", true)]), decode("d1", &[("p", false)])]),
            "ssM"
        );
        assert_eq!(
            judge(&[prefill("p0"), prefill("p1"), decode("d", &[("p0", true), ("p1", false)])]),
            "sMi"
        );
        assert_eq!(judge(&[prefill("p"), decode("d", &[("p", false)])]), "Mi");
    }
}
