//! Hands each step's results to their readers.
//!
//! Waking a reader from the step loop's thread is a system call. So the step loop sends a step's
//! results in one message, to a task on the readers' own runtime.

use std::collections::BTreeMap;

use tokio::sync::mpsc;

use crate::scheduler::{RequestId, Update};

pub enum Post {
    Subscribe(RequestId, mpsc::Sender<Update>),
    Send(RequestId, Update),
    Unsubscribe(RequestId),
}

/// Its queue needs no bound of its own: the scheduler pauses a request whose results are unread.
pub struct Delivery(pub(crate) mpsc::UnboundedReceiver<Vec<Post>>);

impl Delivery {
    /// Ends with the step loop, and so ends the streams that are left.
    pub async fn run(mut self) {
        let mut readers = BTreeMap::new();
        while let Some(posts) = self.0.recv().await {
            for post in posts {
                match post {
                    Post::Subscribe(id, reader) => drop(readers.insert(id, reader)),
                    Post::Unsubscribe(id) => drop(readers.remove(&id)),
                    Post::Send(id, update) => {
                        let is_last = update.is_last();
                        // It fails only if the reader has gone.
                        let _ = readers.get(&id).map(|reader| reader.try_send(update));
                        if is_last {
                            readers.remove(&id);
                        }
                    }
                }
            }
        }
    }
}
