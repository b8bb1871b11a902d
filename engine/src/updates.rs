//! A request's results, on their way from the step loop to its reader.

use std::task::{Context, Poll, ready};

use tokio::sync::mpsc;

use crate::{
    Chunk, RequestError, Scores, Token,
    places::Place,
    scheduler::{Event, RequestId, Update},
    step_loop::{Inbox, Message},
};

/// The scheduler hears of reading each time that this share of the channel has been read.
const READ_SHARE: usize = 16;

/// Results that end with a last one or an error. Dropping this cancels the request.
pub struct Updates<T> {
    id: RequestId,
    results: mpsc::Receiver<Update>,
    inbox: Inbox,
    unreported: usize,
    /// The request's place in the worker, until its last result.
    place: Option<Place>,
    unpack: fn(Update) -> Result<T, RequestError>,
}

impl<T> Updates<T> {
    pub(crate) fn new(
        id: RequestId,
        results: mpsc::Receiver<Update>,
        inbox: Inbox,
        place: Place,
        unpack: fn(Update) -> Result<T, RequestError>,
    ) -> Self {
        Self { id, results, inbox, unreported: 0, place: Some(place), unpack }
    }
}

impl<T> futures::Stream for Updates<T> {
    type Item = Result<T, RequestError>;

    fn poll_next(
        mut self: std::pin::Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Self::Item>> {
        if self.place.is_none() {
            return Poll::Ready(None);
        }
        let update = ready!(self.results.poll_recv(context));
        let update = update.unwrap_or(Update::Failed(RequestError::Stopped));
        self.unreported += 1;
        if update.is_last() {
            self.place = None;
        } else if self.unreported >= self.results.max_capacity() / READ_SHARE {
            let read = std::mem::take(&mut self.unreported);
            let _ = self.inbox.send(Message::Event(Event::Read(self.id, read)));
        }
        Poll::Ready(Some((self.unpack)(update)))
    }
}

impl<T> Drop for Updates<T> {
    fn drop(&mut self) {
        if self.place.is_some() {
            let _ = self.inbox.send(Message::Event(Event::Cancelled(self.id)));
        }
    }
}

impl Update {
    pub(crate) fn into_token(self) -> Result<Token, RequestError> {
        match self {
            Self::Token(token) => Ok(token),
            Self::Failed(error) => Err(error),
            _ => unreachable!("a reply has only tokens"),
        }
    }

    pub(crate) fn into_chunk(self) -> Result<Chunk, RequestError> {
        match self {
            Self::Chunk(chunk) => Ok(chunk),
            Self::Failed(error) => Err(error),
            _ => unreachable!("a prompt for a peer has only chunks"),
        }
    }

    pub(crate) fn into_scores(self) -> Result<Scores, RequestError> {
        match self {
            Self::Scores(scores) => Ok(scores),
            Self::Failed(error) => Err(error),
            _ => unreachable!("a scoring has only scores"),
        }
    }
}
