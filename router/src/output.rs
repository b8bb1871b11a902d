//! Splits one choice's text into reasoning, content and tool calls, and ends it at a stop string or
//! at the limit on calls.

use std::collections::BTreeMap;

use baton_parse::{ParseEvent, Parser, ParserConfig, Stops};

use crate::reply::FinishReason;

/// How a request's output is parsed, and where it ends.
#[derive(Clone)]
pub struct OutputRules {
    pub parser: ParserConfig,
    /// Stop strings apply to the content, and not to the reasoning or to a call's arguments.
    pub stops: Stops,
    /// The reply ends when it has this many calls, or would begin one more.
    pub most_calls: usize,
}

/// Where the model's output was malformed.
#[derive(Default)]
pub struct Slips {
    /// The calls that the parser understood all the same, by kind.
    pub repairs: BTreeMap<&'static str, usize>,
    pub has_leak: bool,
}

pub struct OutputProcessor {
    pub slips: Slips,
    parser: Parser,
    stops: Stops,
    calls_left: usize,
    /// Whether the latest tool call is complete, if there has been one.
    call_is_whole: Option<bool>,
}

impl OutputProcessor {
    pub fn new(OutputRules { parser, stops, most_calls }: OutputRules) -> Self {
        let parser = Parser::new(parser);
        Self { slips: Slips::default(), parser, stops, calls_left: most_calls, call_is_whole: None }
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.is_reasoning()
    }

    /// Whether the reasoning could end here without cutting a call in two.
    pub fn can_end_reasoning(&self) -> bool {
        self.parser.is_reasoning() && !self.parser.is_in_call()
    }

    /// `finish_reason` is set if `text` is the last that the model gives. A stop string or the
    /// limit on calls may end the reply sooner.
    pub fn read(
        &mut self,
        text: &str,
        finish_reason: Option<FinishReason>,
    ) -> (Vec<ParseEvent>, Option<FinishReason>) {
        let mut parsed = self.parser.push(text);
        if let Some(finish_reason) = &finish_reason {
            parsed.extend(self.parser.finish(*finish_reason == FinishReason::Length));
        }
        let mut events = Vec::new();
        let finish_reason =
            parsed.into_iter().find_map(|event| self.take(event, &mut events)).or(finish_reason);
        if finish_reason.is_some() {
            events.extend(content(self.stops.finish()));
        }
        let has_calls =
            finish_reason == Some(FinishReason::Stop) && self.call_is_whole == Some(true);
        (events, if has_calls { Some(FinishReason::Calls) } else { finish_reason })
    }

    fn take(&mut self, event: ParseEvent, events: &mut Vec<ParseEvent>) -> Option<FinishReason> {
        match event {
            ParseEvent::Content(text) => {
                let (settled, stop) = self.stops.push(&text);
                events.extend(content(settled));
                return stop.map(FinishReason::StopString);
            }
            ParseEvent::Call(_) if self.calls_left == 0 => return Some(FinishReason::Stop),
            ParseEvent::Call(_) => {
                events.extend(content(self.stops.finish()).into_iter().chain([event]));
                self.calls_left -= 1;
                self.call_is_whole = Some(false);
            }
            ParseEvent::CallEnd => {
                events.push(event);
                self.call_is_whole = Some(true);
                return (self.calls_left == 0).then_some(FinishReason::Stop);
            }
            ParseEvent::Recovery(kind) => {
                *self.slips.repairs.entry(kind).or_default() += 1;
                metrics::counter!("baton_parser_recoveries_total", "kind" => kind).increment(1)
            }
            ParseEvent::Leak => {
                self.slips.has_leak = true;
                metrics::counter!("baton_markup_leaks_total").increment(1)
            }
            ParseEvent::Reasoning(_) | ParseEvent::Arguments(_) => events.push(event),
        }
        None
    }
}

fn content(text: String) -> Option<ParseEvent> {
    (!text.is_empty()).then_some(ParseEvent::Content(text))
}
