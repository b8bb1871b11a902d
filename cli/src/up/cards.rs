//! Gives each worker its own cards.

use baton_service::{Device, Settings};

use super::Error;

/// The flags that tell each worker its devices, prefill workers first.
pub fn share_out(settings: &Settings) -> Result<Vec<Vec<String>>, Error> {
    let (workers, ranks) =
        (usize::from(settings.prefill + settings.decode), usize::from(settings.tp));
    let (needed, present) = (workers * ranks, baton_worker::usable_cards(settings.device)?);
    let cards = if settings.cards.is_empty() {
        (0..present as u16).collect()
    } else {
        settings.cards.clone()
    };
    if present == 0 {
        return Ok(vec![Vec::new(); workers]);
    }
    if cards.len() >= needed {
        let flag = |own: &[u16]| {
            format!("--cards={}", Vec::from_iter(own.iter().map(u16::to_string)).join(","))
        };
        return Ok(cards.chunks(ranks).take(workers).map(|own| vec![flag(own)]).collect());
    }
    let shortage = Error::TooFewCards { needed, found: cards.len() };
    if settings.device == Device::Cuda || !settings.cards.is_empty() {
        return Err(shortage);
    }
    tracing::warn!("using the CPU, as {shortage}");
    Ok(vec![vec!["--device=cpu".into()]; workers])
}
