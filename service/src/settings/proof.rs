//! What the router keeps of each request, and how many replies it has computed again.

use std::{num::NonZeroU32, time::Duration};

use clap::Args;

/// Ten years.
const MOST_HOURS: f64 = 87_600.0;

#[derive(Args, Clone)]
#[command(next_help_heading = "Proving replies")]
pub struct ProofSettings {
    /// The oldest request logs are removed before their folder is larger than this
    #[arg(long, value_name = "N", default_value = "1024")]
    pub request_log_mb: NonZeroU32,

    /// How long prompts and replies are kept for `baton replay`. With 0, none is
    #[arg(long, value_name = "HOURS", default_value_t = 0.0, value_parser = up_to(MOST_HOURS))]
    pub capture_hours: f64,

    /// The oldest captures are removed before their folder is larger than this
    #[arg(long, value_name = "N", default_value = "4096")]
    pub capture_mb: NonZeroU32,

    /// The share of replies that another worker computes again, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.01, value_parser = up_to(1.0))]
    pub spot_check: f64,
}

impl ProofSettings {
    pub fn capture_lifetime(&self) -> Option<Duration> {
        (self.capture_hours > 0.0).then(|| Duration::from_secs_f64(3600.0 * self.capture_hours))
    }
}

/// Parses a number from 0 to `most`.
pub fn up_to(most: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| (0.0..=most).contains(number));
        number.ok_or_else(|| format!("it must be a number from 0 to {most}"))
    }
}
