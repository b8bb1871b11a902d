//! One process of the benchmark. Both run the daemons' own room code.

use std::{
    io::{self, Write},
    os::{fd::AsFd, unix::net},
    sync::Arc,
    time::Instant,
};

use baton_transfer::{
    DataPlane, Identity, NetworkScope,
    audit::{Journal, Record},
    room::{ControlStream, LocalPeer, Receiver, RoomId, Sender},
};
use futures::{FutureExt, StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixStream, unix::OwnedReadHalf},
    sync::{Mutex, mpsc, oneshot},
};

use super::{Load, Rates, pages::Pages};
use crate::Failure;

struct Side {
    data_plane: DataPlane,
    local: LocalPeer,
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: Arc<Mutex<OwnedReadHalf>>,
}

struct NoJournal;

impl Journal for NoJournal {
    fn write(&self, _: &Record) {}
}

pub fn run(sends: bool, load: &Load) -> Result<(), Failure> {
    let total = usize::from(load.mib) << 20;
    let data_plane = DataPlane::start(
        baton_transfer::Ucx::start(NetworkScope::Network)?.allocate(if sends {
            total
        } else {
            2 * total
        })?,
    )?;
    let memory = Arc::new(baton_worker::memory_of(&data_plane));
    baton_service::runtime(1)?.block_on(async {
        let (side, writing) = Side::connect(data_plane)?;
        let mut rooms = 1..;
        for &page_kib in &load.page_kib {
            let sizes = [usize::from(page_kib) << 10, total];
            let kinds = [false, true].map(|verifies| Pages::new(&memory, sends, sizes, verifies));
            let mut rates = [Vec::new(), Vec::new()];
            for (turn, room) in (0..2 * (usize::from(load.rounds) + 1)).zip(&mut rooms) {
                let pages = &kinds[turn % 2];
                match sends {
                    true => side.send(pages, room).await?,
                    false => rates[turn % 2].push(side.receive(pages, room).await?),
                }
            }
            if let (false, Some(transport)) = (sends, side.data_plane.transport()) {
                let [bare_gb_s, verified_gb_s] = rates.map(|mut rates| median(&mut rates[1..]));
                let rates = Rates { transport, page_kib, bare_gb_s, verified_gb_s };
                writeln!(io::stdout(), "{}", serde_json::to_string(&rates)?)?;
            }
        }
        drop(side);
        Ok(writing.await??)
    })
}

impl Side {
    /// Also gives the task that writes to the peer, which ends once the side has been dropped.
    fn connect(
        data_plane: DataPlane,
    ) -> io::Result<(Self, tokio::task::JoinHandle<io::Result<()>>)> {
        let socket = net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_nonblocking(true)?;
        let (incoming, mut writer) = UnixStream::from_std(socket)?.into_split();
        let (outgoing, mut frames) = mpsc::channel::<Vec<u8>>(ControlStream::CAPACITY);
        let writing = tokio::spawn(async move {
            while let Some(frame) = frames.recv().await {
                writer
                    .write_all(&[&(frame.len() as u32).to_le_bytes(), &frame[..]].concat())
                    .await?;
            }
            Ok(())
        });
        let identity = Identity::of_this_process("bench".into());
        let local = LocalPeer { identity, pools: Vec::new(), journal: Arc::new(NoJournal) };
        Ok((Self { data_plane, local, outgoing, incoming: Arc::new(incoming.into()) }, writing))
    }

    /// Rooms follow each other on one socket.
    fn control(&self) -> ControlStream {
        let next = |socket: Arc<Mutex<OwnedReadHalf>>| async move {
            let frame = read_frame(&socket).await.map_err(|error| error.to_string());
            Some((frame, socket))
        };
        let incoming = Box::new(stream::unfold(self.incoming.clone(), next).boxed());
        ControlStream { outgoing: self.outgoing.clone(), incoming }
    }

    /// Waits until the peer is ready too, so that neither's preparations are timed.
    async fn meet(&self) -> Result<(), Failure> {
        self.outgoing.send(Vec::new()).await?;
        Ok(read_frame(&self.incoming).await.map(drop)?)
    }

    async fn send(&self, pages: &Pages, room: u64) -> Result<(), Failure> {
        self.meet().await?;
        pages.fill(room);
        self.meet().await?;
        let sender = Sender::accept(&self.local, self.control(), &self.data_plane).await?;
        Ok(sender.send(stream::iter(pages.chunks().map(Ok))).await?)
    }

    /// Gives the room's rate in GB/s, from its invitation until its pages may be used.
    async fn receive(&self, pages: &Pages, number: u64) -> Result<f64, Failure> {
        let room = RoomId { incarnation: self.local.identity.incarnation, number };
        let receive_handle = self.data_plane.receive_handle("sender", room).await?;
        let receive_buffer = pages.clone();
        self.meet().await?;
        self.meet().await?;
        let began = Instant::now();
        let (answer, answered) = oneshot::channel();
        let receiver = Receiver::invite(&self.local, self.control(), receive_handle, room, "bench");
        let timed = async { Ok::<_, Failure>((answered.await??, began.elapsed())) };
        let ((arrival, elapsed), ()) =
            tokio::try_join!(timed, receiver.receive(receive_buffer, answer).map(Ok))?;
        self.data_plane.note_transport(arrival.transport);
        if !pages.hold_contents_of(number) {
            return Err("the pages that arrived are not those that were sent".into());
        }
        Ok(pages.ranges.iter().map(|range| range.len() as f64).sum::<f64>()
            / elapsed.as_secs_f64()
            / 1e9)
    }
}

async fn read_frame(socket: &Mutex<OwnedReadHalf>) -> io::Result<Vec<u8>> {
    let mut socket = socket.lock().await;
    let mut frame = vec![0; socket.read_u32_le().await? as usize];
    socket.read_exact(&mut frame).await.map(|_| frame)
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
