use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::{Client, Output, at_once, prompt};

const SESSIONS: usize = 80;
const TURNS: usize = 3;
const REPLY_TOKENS: usize = 24;
/// Bounds the traffic if the trouble takes long.
const MOST_REPEATS: usize = 200;

/// Multi-turn conversations, and the replies that an undisturbed cluster gave to them.
pub struct Sessions(Vec<Vec<(serde_json::Value, Output)>>);

impl Sessions {
    pub fn record(undisturbed: &Client) -> Self {
        Self(at_once(0..SESSIONS, |session| {
            let mut history = prompt(0, 60);
            let turn = |turn| {
                history.extend(prompt(session * TURNS + turn, 1 + session % 50));
                let request =
                    Output::request(&history, REPLY_TOKENS, (session % 2 == 0).then_some(session));
                let reply = undisturbed.complete(&request);
                history.extend(&reply.tokens);
                (request, reply)
            };
            (0..TURNS).map(turn).collect()
        }))
    }

    /// Holds the conversations again and again until `trouble` has returned, and requires the same
    /// bits. Some clients hang up in the middle of a reply and ask again. Gives the replies' count.
    pub fn replay(&self, client: &Client, trouble: impl FnOnce() + Send) -> usize {
        let calm = AtomicBool::new(false);
        let replies = AtomicUsize::new(0);
        let converse = |(session, turns): (usize, &Vec<(_, Output)>)| {
            for repeat in (0..MOST_REPEATS).take_while(|&repeat| repeat == 0 || !calm.load(Relaxed))
            {
                for (turn, (request, wanted)) in turns.iter().enumerate() {
                    let events = || client.stream("/v1/completions", request);
                    if (session + repeat + turn) % 7 == 0 {
                        events().take(session % 5).for_each(drop);
                    }
                    assert_eq!(
                        &events().fold(Output::default(), |sum, event| sum.with(&event)),
                        wanted
                    );
                    replies.fetch_add(1, Relaxed);
                }
            }
        };
        std::thread::scope(|scope| {
            let clients = scope.spawn(|| at_once(self.0.iter().enumerate(), converse));
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(trouble));
            calm.store(true, Relaxed);
            clients.join().unwrap();
            outcome.unwrap();
        });
        replies.into_inner()
    }
}
