//! Launches that have been asked for and not yet given to the driver.

use std::{ops::Range, sync::Arc};

use super::{
    arguments::{Address, Argument},
    exchange::Exchange,
    gpu::Result,
    kernel::{Grid, Kernel},
    stream::Stream,
};

#[derive(Clone, PartialEq)]
enum Command {
    /// The range is that of its arguments among the record's words.
    Launch(Arc<Kernel>, Grid, Range<usize>),
    Gather {
        from: Address,
        to: Address,
        bytes: usize,
    },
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

    pub fn has_gathers(&self) -> bool {
        self.commands.iter().any(|command| matches!(command, Command::Gather { .. }))
    }

    pub fn name(&self, command: usize) -> &'static str {
        match &self.commands[command] {
            Command::Launch(kernel, ..) => kernel.name,
            Command::Gather { .. } => "gather",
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

    pub fn gather(&mut self, from: Address, to: Address, bytes: usize) {
        self.commands.push(Command::Gather { from, to, bytes });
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
            &Command::Gather { from, to, bytes } => exchange.gather(from, to, bytes, stream),
        }
    }
}
