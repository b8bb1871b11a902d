//! From one choice's text to what its client is sent.

use crate::{
    parse::{Event, Expectations, Parser},
    reply::Ending,
    text::Stops,
};

/// How a reply is to be read.
#[derive(Clone)]
pub struct Rules {
    pub expected: Expectations,
    /// They apply to the content, and not to the reasoning or to a call's arguments.
    pub stops: Stops,
    /// The reply ends when it has this many calls, or would begin one more.
    pub most_calls: usize,
}

pub struct Reader {
    parser: Parser,
    stops: Stops,
    calls_left: usize,
    /// Whether the latest call is whole, if there has been one.
    call_is_whole: Option<bool>,
}

impl Reader {
    pub fn new(Rules { expected, stops, most_calls }: Rules) -> Self {
        Self { parser: Parser::new(expected), stops, calls_left: most_calls, call_is_whole: None }
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.is_reasoning()
    }

    /// `ending` says how the model ended with this text, if it did. The reply may end sooner.
    pub fn read(&mut self, text: &str, ending: Option<Ending>) -> (Vec<Event>, Option<Ending>) {
        let mut parsed = self.parser.push(text);
        if let Some(ending) = &ending {
            parsed.extend(self.parser.finish(*ending == Ending::Length));
        }
        let mut events = Vec::new();
        let ending = parsed.into_iter().find_map(|event| self.take(event, &mut events)).or(ending);
        if ending.is_some() {
            events.extend(content(self.stops.finish()));
        }
        let has_calls = ending == Some(Ending::Stop) && self.call_is_whole == Some(true);
        (events, if has_calls { Some(Ending::Calls) } else { ending })
    }

    fn take(&mut self, event: Event, events: &mut Vec<Event>) -> Option<Ending> {
        match event {
            Event::Content(text) => {
                let (settled, stop) = self.stops.push(&text);
                events.extend(content(settled));
                return stop.map(Ending::StopString);
            }
            Event::Call(_) if self.calls_left == 0 => return Some(Ending::Stop),
            Event::Call(_) => {
                events.extend(content(self.stops.finish()).into_iter().chain([event]));
                (self.calls_left, self.call_is_whole) = (self.calls_left - 1, Some(false));
            }
            Event::CallEnd => {
                events.push(event);
                self.call_is_whole = Some(true);
                return (self.calls_left == 0).then_some(Ending::Stop);
            }
            Event::Recovery(kind) => {
                metrics::counter!("baton_parser_recoveries_total", "kind" => kind).increment(1)
            }
            Event::Leak => metrics::counter!("baton_markup_leaks_total").increment(1),
            Event::Reasoning(_) | Event::Arguments(_) => events.push(event),
        }
        None
    }
}

fn content(text: String) -> Option<Event> {
    (!text.is_empty()).then_some(Event::Content(text))
}
