//! Bounds how many sequences a worker holds, running or queued.

use std::sync::Arc;

use parking_lot::Mutex;

/// The most choices of one completion. Those of a request that is in may go past the limit, since
/// it could otherwise never be served by a worker with fewer places.
pub const MOST_CHOICES: usize = 128;

#[derive(Clone)]
pub struct Places {
    limit: usize,
    /// The request id of each sequence.
    taken: Arc<Mutex<Vec<Arc<str>>>>,
}

/// Dropping it frees the place.
pub struct Place {
    places: Places,
    request_id: Arc<str>,
}

impl Places {
    pub fn new(limit: usize) -> Self {
        Self { limit, taken: Arc::default() }
    }

    pub fn take(&self, request_id: &str) -> Option<Place> {
        let mut taken = self.taken.lock();
        let is_further_choice = || !request_id.is_empty() && taken.contains(&request_id.into());
        let beyond_limit = (taken.len() + 1).saturating_sub(self.limit);
        if beyond_limit >= MOST_CHOICES || beyond_limit > 0 && !is_further_choice() {
            return None;
        }
        let request_id = Arc::<str>::from(request_id);
        taken.push(request_id.clone());
        Some(Place { places: self.clone(), request_id })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut taken = self.places.taken.lock();
        if let Some(at) = taken.iter().position(|id| Arc::ptr_eq(id, &self.request_id)) {
            taken.swap_remove(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_choices_of_a_request_that_is_in_go_past_the_limit() {
        let places = Places::new(2);
        let first = places.take("").unwrap();
        let choices = Vec::from_iter(std::iter::from_fn(|| places.take("many")));
        assert_eq!(choices.len(), MOST_CHOICES);
        drop(choices);
        let _second = places.take("second").unwrap();
        assert!(places.take("third").is_none() && places.take("").is_none());
        drop(first);
        assert!(places.take("third").is_some());
    }
}
