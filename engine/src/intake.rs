//! Checks requests, bounds how many a worker holds, and hands them to the step loop.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use baton_prefix::Key;
use tokio::{
    sync::{Semaphore, mpsc},
    time::Instant,
};

use crate::{
    Chunk, Claim, Fingerprint, Generation, RequestError, Sampling, ScoreKind, Scores, Scoring,
    Token, TokenMask, Updates,
    cache::{AllocationRequest, Purpose},
    places::{MOST_CHOICES, Places},
    scheduler::{Goal, RemotePrefill, Reply, Request, RequestId, Scorer, Update},
    step_loop::{Inbox, Message},
};

/// A cancelled request frees its place before the step loop has taken its arrival. The inbox holds
/// at most this many arrivals for each place.
const UNSEEN_FACTOR: usize = 4;

/// What the requests of a worker must fit.
#[derive(Clone, Debug)]
pub struct Bounds {
    pub fingerprint: Fingerprint,
    pub page_tokens: usize,
    pub vocabulary: usize,
    /// The most tokens in one sequence: the context, or the whole cache if that is smaller.
    pub max_context: usize,
    /// The most requests at once, running or not.
    pub places: usize,
    /// The results that may wait for a slow reader before its request pauses.
    pub unread_results: usize,
}

pub struct Intake {
    bounds: Bounds,
    inbox: Inbox,
    arrivals: AtomicU64,
    places: Places,
    unseen: Arc<Semaphore>,
}

impl Intake {
    pub(crate) fn new(bounds: Bounds, inbox: Inbox) -> Self {
        let places = Places::new(bounds.places);
        let unseen = Semaphore::new(UNSEEN_FACTOR * (bounds.places + MOST_CHOICES)).into();
        Self { bounds, inbox, arrivals: AtomicU64::new(0), places, unseen }
    }

    pub fn bounds(&self) -> &Bounds {
        &self.bounds
    }

    /// Says whether [`generate`](Self::generate) would take `generation` now.
    pub fn check(&self, generation: &Generation) -> Result<(), RequestError> {
        let Generation { prompt, generated, max_tokens, sampling, .. } = generation;
        if prompt.is_empty() || generated.len() >= *max_tokens {
            let problem = "there is no prompt, or nothing left to generate";
            return Err(RequestError::Invalid(problem.into()));
        }
        self.check_length(prompt.len() + generated.len() + 1)?;
        self.check_ids(prompt.iter().chain(generated).chain(sampling.logit_bias.keys()))?;
        sampling.check()
    }

    /// Starts a reply. Its prompt is computed by the first of `peers` that can take it, or else
    /// here.
    pub fn generate(
        &self,
        request_id: &str,
        generation: Generation,
        mask: Option<TokenMask>,
        peers: &[String],
    ) -> Result<Updates<Token>, RequestError> {
        self.check(&generation)?;
        let goal = Goal::Reply(Reply::new(&generation, mask, self.bounds.max_context).into());
        let Generation { claim, prompt, generated, cache_salt, .. } = generation;
        let tokens = [prompt, generated].concat();
        // The last token is always fed, for its logits.
        let need = self.need(&tokens[..tokens.len() - 1], &cache_salt);
        let remote = Some(RemotePrefill::new(peers, cache_salt));
        let request = self.request(request_id, tokens, need, goal, remote);
        self.submit(request.claimed(claim), Update::into_token)
    }

    /// Computes `tokens`, and gives their pages as they are sealed, but for the first `skipped`.
    /// Those it compares with `peer_checksums`.
    pub fn prefill(
        &self,
        request_id: &str,
        claim: Claim,
        tokens: Vec<u32>,
        cache_salt: &str,
        skipped: usize,
        peer_checksums: Vec<u32>,
    ) -> Result<Updates<Chunk>, RequestError> {
        if tokens.is_empty() {
            return Err(RequestError::Invalid("there are no tokens to compute".into()));
        }
        self.check_length(tokens.len())?;
        self.check_ids(&tokens)?;
        let need = self.need(&tokens, cache_salt);
        let goal = Goal::Pages { sent: skipped, peer_checksums };
        let request = self.request(request_id, tokens, need, goal, None);
        self.submit(request.claimed(claim), Update::into_chunk)
    }

    pub fn score(
        &self,
        request_id: &str,
        scoring: Scoring,
    ) -> Result<Updates<Scores>, RequestError> {
        let Scoring { claim, tokens, first, cache_salt, kind, is_background } = &scoring;
        let claim = claim.clone();
        if !(1..tokens.len()).contains(first) {
            return Err(RequestError::Invalid("there is no token to score after the first".into()));
        }
        self.check_length(tokens.len())?;
        let sampling = match kind {
            ScoreKind::Prompt { top } => &Sampling { logprobs: Some(*top), ..Sampling::default() },
            ScoreKind::Reply(sampling) => sampling,
        };
        self.check_ids(tokens.iter().chain(sampling.logit_bias.keys()))?;
        sampling.check()?;
        let need = self.need(&tokens[..first - 1], cache_salt);
        let need = AllocationRequest { is_background: *is_background, ..need };
        let (scorer, tokens) = Scorer::new(scoring);
        let goal = Goal::Scores(scorer.into());
        let request = self.request(request_id, tokens, need, goal, None);
        self.submit(request.claimed(claim), Update::into_scores)
    }

    pub(crate) fn tell(&self, message: Message) {
        let _ = self.inbox.send(message);
    }

    fn request(
        &self,
        name: &str,
        tokens: Vec<u32>,
        need: AllocationRequest,
        goal: Goal,
        remote: Option<RemotePrefill>,
    ) -> Request {
        let now = Instant::now().into_std();
        Request::new(name, tokens, need, goal, remote, self.bounds.unread_results, now)
    }

    /// Pages are shared only between requests with the same salt.
    fn need(&self, tokens: &[u32], salt: &str) -> AllocationRequest {
        let root = Key::root(&self.bounds.fingerprint.0, salt);
        let keys = root.chain(tokens, self.bounds.page_tokens).into();
        let purpose = Purpose::Compute;
        AllocationRequest { root, keys, tokens: tokens.len(), purpose, is_background: false }
    }

    fn check_length(&self, tokens: usize) -> Result<(), RequestError> {
        let limit = self.bounds.max_context;
        if tokens <= limit { Ok(()) } else { Err(RequestError::TooLong { tokens, limit }) }
    }

    fn check_ids<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> Result<(), RequestError> {
        let vocabulary = self.bounds.vocabulary;
        match ids.into_iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => Err(RequestError::Invalid(format!(
                "token {id} is beyond the vocabulary of {vocabulary}"
            ))),
            None => Ok(()),
        }
    }

    fn submit<T>(
        &self,
        request: Request,
        unpack: fn(Update) -> Result<T, RequestError>,
    ) -> Result<Updates<T>, RequestError> {
        let place = self.places.take(request.name()).ok_or(RequestError::Overloaded)?;
        let unseen = self.unseen.clone().try_acquire_owned().or(Err(RequestError::Overloaded))?;
        let arrival = self.arrivals.fetch_add(1, Ordering::Relaxed);
        let id = RequestId::new(arrival, request.need().is_background);
        let (reader, results) = mpsc::channel(self.bounds.unread_results);
        let arrival = Message::Arrival { id, request: request.into(), reader, _unseen: unseen };
        self.inbox.send(arrival).or(Err(RequestError::Stopped))?;
        Ok(Updates::new(id, results, self.inbox.clone(), place, unpack))
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.tell(Message::Stop);
    }
}
