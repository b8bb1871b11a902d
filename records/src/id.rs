//! The ids that clients see, each of which leads back to its request.

/// What the APIs put before a request's id to name its reply.
const REPLY_PREFIXES: [&str; 4] = ["chatcmpl-", "cmpl-", "msg_", "resp_"];
const TAG_DIGITS: usize = 16;
const RANDOM_DIGITS: usize = 8;

/// A new id for a part of a reply, such as a tool call, to be put after a prefix and `_`.
pub fn of_part(request_id: &str) -> String {
    format!("{}{:0RANDOM_DIGITS$x}", tag(request_id), rand::random::<u32>())
}

/// Whether `id` is that of the request, of its reply, or of a part of that.
pub fn leads_to(id: &str, request_id: &str) -> bool {
    let id = id.trim();
    let is_reply = |prefix: &&str| id.strip_prefix(prefix) == Some(request_id);
    let part = id.rsplit_once('_').filter(|(_, own)| own.len() == TAG_DIGITS + RANDOM_DIGITS);
    id == request_id
        || REPLY_PREFIXES.iter().any(is_reply)
        || part.is_some_and(|(_, own)| own.starts_with(&tag(request_id)))
}

fn tag(request_id: &str) -> String {
    blake3::hash(request_id.as_bytes()).to_hex()[..TAG_DIGITS].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_of_a_request_leads_to_it_and_to_no_other() {
        let call = format!("call_{}", of_part("inc-14"));
        for id in ["inc-14", " inc-14\r\n", "chatcmpl-inc-14", "msg_inc-14", "resp_inc-14", &call] {
            assert!(leads_to(id, "inc-14"), "{id}");
            assert!(!leads_to(id, "14") && !leads_to(id, "inc-1"), "{id}");
        }
    }
}
