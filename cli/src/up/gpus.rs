//! Gives each worker its own GPUs.

use baton_proto::Role;
use baton_service::{Device, Settings};

use super::Error;

/// The flags that tell each worker its devices, prefill workers first.
pub fn assign(settings: &Settings) -> Result<Vec<Vec<String>>, Error> {
    let roles =
        [(Role::Prefill, settings.cluster.prefill), (Role::Decode, settings.cluster.decode)];
    let of_role = |(role, count)| {
        vec![usize::from(settings.compute.layout(role).cards()); usize::from(count)]
    };
    let ranks = roles.map(of_role).concat();
    let workers = ranks.len();
    let needed = ranks.iter().sum();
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
        let mut left = &gpus[..];
        return Ok(ranks
            .iter()
            .filter_map(|&count| left.split_off(..count))
            .map(|own| vec![flag(own)])
            .collect());
    }
    let shortage = Error::TooFewGpus { needed, found: gpus.len() };
    if settings.compute.device == Device::Cuda || !settings.compute.cards.is_empty() {
        return Err(shortage);
    }
    tracing::warn!("using the CPU, as {shortage}");
    Ok(vec![vec!["--device=cpu".into()]; workers])
}
