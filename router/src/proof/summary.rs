//! Turns a request that has ended into its line, which has hashes in the place of tokens.

use baton_records::{CANCELLED, ChoiceRecord, Drawn, RequestRecord};

use crate::{cluster::Course, output::Slips, reply::FinishReason};

/// A loop is a stretch that repeats with a period of at most this many tokens.
const LONGEST_PERIOD: usize = 64;
/// Code and tables repeat too, so it must go on for this many tokens, and this many periods.
const SHORTEST_LOOP: usize = 32;
const FEWEST_REPEATS: usize = 3;
/// About what a line takes in memory, and again for each worker that a choice was placed on.
const LINE_BYTES: usize = 1 << 10;

#[derive(Default)]
pub struct Ended {
    pub record: RequestRecord,
    pub choices: Vec<EndedChoice>,
}

pub struct EndedChoice {
    pub index: usize,
    pub finish_reason: Option<FinishReason>,
    pub slips: Slips,
    pub course: Course,
}

impl Ended {
    pub fn line_bytes(&self) -> usize {
        let legs: usize = self.choices.iter().map(|choice| choice.course.legs.len()).sum();
        LINE_BYTES * (1 + legs)
    }

    pub fn token_bytes(&self) -> usize {
        self.choices.iter().map(|choice| choice.course.held_bytes()).sum()
    }

    /// The finish reason of a reply that has none of its own.
    pub fn unfinished(&self) -> &'static str {
        let has_failed = self.record.error.as_ref().is_some_and(|error| error.code != CANCELLED);
        if has_failed { "error" } else { CANCELLED }
    }

    /// Also gives the course of each of the line's choices.
    pub fn summarise(self) -> (RequestRecord, Vec<Course>) {
        let unfinished = self.unfinished();
        let Self { mut record, mut choices } = self;
        choices.sort_by_key(|choice| choice.index);
        record.choices = choices.iter().map(EndedChoice::summary).collect();
        let courses = Vec::from_iter(choices.into_iter().map(|choice| choice.course));

        let all = &record.choices;
        record.completion_tokens = all.iter().map(|choice| choice.completion_tokens).sum();
        record.failovers = courses.iter().map(|course| course.failovers).sum();
        let author = courses.iter().find_map(|course| course.authors.first());
        record.system_fingerprint = author.map(|worker| worker.system_fingerprint());
        let marks = [
            ("loop", all.iter().any(|choice| choice.has_loop)),
            ("leaked_markup", all.iter().any(|choice| choice.has_leak)),
        ];
        record.looks_wrong = marks.iter().filter(|own| own.1).map(|own| own.0.into()).collect();
        record.finish_reason = match all.first() {
            _ if record.error.is_some() => unfinished.into(),
            Some(first) if all.iter().all(|choice| choice.finish_reason != CANCELLED) => {
                first.finish_reason.clone()
            }
            _ => CANCELLED.into(),
        };
        (record, courses)
    }
}

impl EndedChoice {
    fn summary(&self) -> ChoiceRecord {
        let Self { index, finish_reason, slips, course } = self;
        ChoiceRecord {
            index: *index,
            finish_reason: finish_reason.as_ref().map_or(CANCELLED, FinishReason::name).into(),
            is_grammar_loosened: course.is_grammar_loosened,
            interjection: course.interjection.clone(),
            repairs: slips.repairs.iter().map(|(&kind, &count)| (kind.into(), count)).collect(),
            has_leak: slips.has_leak,
            has_loop: has_loop(&Drawn::tokens(&course.capture.reply)),
            workers: course.legs.clone(),
            ..course.capture.summary()
        }
    }
}

fn has_loop(tokens: &[u32]) -> bool {
    (1..=LONGEST_PERIOD.min(tokens.len())).any(|period| {
        let mut run = 0;
        tokens.iter().zip(&tokens[period..]).any(|(earlier, later)| {
            run = if earlier == later { run + 1 } else { 0 };
            run >= SHORTEST_LOOP.max(FEWEST_REPEATS * period)
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_is_a_long_run_of_a_short_period_anywhere_in_the_reply() {
        let reply = |period: u32, tokens: usize| {
            Vec::from_iter((100..150).chain((0..period).cycle().take(tokens)).chain(200..210))
        };
        assert!(has_loop(&reply(1, 33)) && has_loop(&reply(5, 37)) && has_loop(&reply(64, 256)));
        assert!(!has_loop(&reply(1, 32)) && !has_loop(&reply(64, 255)));
        assert!(!has_loop(&reply(65, 1000)) && !has_loop(&[]));
    }
}
