//! How the router writes prompts and chooses workers.

use std::path::PathBuf;

use clap::Args;

use crate::choices::{Effort, Placement, Revision, Switch};

#[derive(Args, Clone)]
#[command(next_help_heading = "Router")]
pub struct RouterSettings {
    /// The model's name in the API [default: as --model]
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Option<String>,

    /// Further names that requests may give the model. `*` in one stands for any text
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub model_aliases: Vec<String>,

    /// Whether a model that can think does so when a request does not say
    #[arg(long, value_enum, default_value_t = Switch::On)]
    pub thinking: Switch,

    /// How hard it thinks when a request does not say
    #[arg(long, value_enum, value_name = "EFFORT", default_value_t = Effort::High)]
    pub reasoning_effort: Effort,

    /// The least effort of a request that thinks, whatever it asks for
    #[arg(long, value_enum, value_name = "EFFORT")]
    pub min_reasoning_effort: Option<Effort>,

    /// The revision of DeepSeek-V4's prompt format [default: as the checkpoint says, or original]
    #[arg(long, value_enum, value_name = "REVISION")]
    pub v4_revision: Option<Revision>,

    /// A Jinja template to use instead of the model's own. DeepSeek-V4 takes none
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,

    /// How the router chooses among workers
    #[arg(long, value_enum, value_name = "POLICY", default_value_t = Placement::CacheAware)]
    pub placement: Placement,

    /// Makes the router check its settings and its model's files, and then exit
    #[arg(long, hide = true, action = clap::ArgAction::Set, default_value_t = false)]
    pub only_check: bool,
}
