//! Gives each worker its own GPUs.

use baton_service::{Device, Settings};

use super::Error;

/// The flags that tell each worker its devices, prefill workers first.
pub fn assign(settings: &Settings) -> Result<Vec<Vec<String>>, Error> {
    let workers = usize::from(settings.cluster.prefill + settings.cluster.decode);
    let ranks = usize::from(settings.compute.tp);
    let needed = workers * ranks;
    let present = baton_worker::usable_gpus(settings.compute.device)?;
    let gpus = if settings.compute.cards.is_empty() {
        (0..present as u16).collect()
    } else {
        settings.compute.cards.clone()
    };
    if present == 0 {
        return Ok(vec![Vec::new(); workers]);
    }
    if gpus.len() >= needed {
        let flag = |own: &[u16]| {
            format!("--cards={}", Vec::from_iter(own.iter().map(u16::to_string)).join(","))
        };
        return Ok(gpus.chunks(ranks).take(workers).map(|own| vec![flag(own)]).collect());
    }
    let shortage = Error::TooFewGpus { needed, found: gpus.len() };
    if settings.compute.device == Device::Cuda || !settings.compute.cards.is_empty() {
        return Err(shortage);
    }
    tracing::warn!("using the CPU, as {shortage}");
    Ok(vec![vec!["--device=cpu".into()]; workers])
}
