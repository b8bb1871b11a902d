//! Launches that have been asked for and not yet given to the driver.

use std::{ops::Range, sync::Arc};

use super::{
    arguments::Argument,
    exchange::{Exchange, Transfer},
    gpu::Result,
    group::GroupRank,
    kernel::{Grid, Kernel},
    stream::Stream,
};

#[derive(Clone, PartialEq)]
enum Command {
    /// The range is that of its arguments among the record's words.
    Launch(Arc<Kernel>, Grid, Range<usize>),
    Transfer(Transfer),
}

#[derive(Clone, Default, PartialEq)]
pub struct Record {
    commands: Vec<Command>,
    words: Vec<u64>,
}

impl Record {
    pub fn len(&self) -> usize {
        self.commands.len()
    }

    pub fn clear(&mut self) {
        self.commands.clear();
        self.words.clear();
    }

    fn transfers(&self) -> impl Iterator<Item = &Transfer> {
        self.commands
            .iter()
            .filter_map(|own| if let Command::Transfer(own) = own { Some(own) } else { None })
    }

    /// Must come before its transfers are launched or captured. The stages of a pipeline do not
    /// meet for their sends, since each is at another step. They allocate nothing once started.
    pub fn prepare(&self, exchange: &Exchange) -> Result<()> {
        let is_of_all =
            |own: &Transfer| matches!(own, Transfer::Gather { .. } | Transfer::Scatter { .. });
        if self.transfers().any(is_of_all) {
            exchange.with_peers(GroupRank::meet)?;
        }
        self.transfers().next().map_or(Ok(()), |_| exchange.with_peers(GroupRank::begin_gathers))
    }

    pub fn name(&self, command: usize) -> &'static str {
        match &self.commands[command] {
            Command::Launch(kernel, ..) => kernel.name,
            Command::Transfer(_) => "exchange",
        }
    }

    pub fn launch(&mut self, kernel: Arc<Kernel>, grid: Grid, arguments: &[&dyn Argument]) {
        let words = &mut self.words;
        let first = words.len();
        assert_eq!(arguments.len(), kernel.argument_bytes.len(), "{}", kernel.name);
        for (argument, &expected) in arguments.iter().zip(&kernel.argument_bytes) {
            argument.write(&mut |bytes| {
                assert_eq!(bytes.len(), expected, "{}", kernel.name);
                let start = words.len();
                words.resize(start + expected.div_ceil(8), 0);
                bytemuck::cast_slice_mut(&mut words[start..])[..expected].copy_from_slice(bytes);
            });
        }
        self.commands.push(Command::Launch(kernel, grid, first..words.len()));
    }

    pub fn transfer(&mut self, transfer: Transfer) {
        self.commands.push(Command::Transfer(transfer));
    }

    pub fn issue_all(&self, stream: &Stream, exchange: &Exchange) -> Result<()> {
        (0..self.len()).try_for_each(|command| self.issue(command, stream, exchange))
    }

    pub fn issue(&self, command: usize, stream: &Stream, exchange: &Exchange) -> Result<()> {
        match &self.commands[command] {
            Command::Launch(kernel, grid, words) => {
                metrics::counter!("baton_kernel_launches_total").increment(1);
                kernel.launch(*grid, &self.words[words.clone()], stream)
            }
            &Command::Transfer(transfer) => exchange.transfer(transfer, stream),
        }
    }
}
