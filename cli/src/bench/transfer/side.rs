//! One process of the benchmark. Both run the daemons' own room code.

use std::{
    io::{self, Write},
    os::{fd::AsFd, unix::net},
    sync::Arc,
    time::Instant,
};

use baton_transfer::{
    Identity, Link, Reach,
    audit::{Journal, Record},
    room::{Line, Receiver, RoomId, Sender, Station},
};
use futures::{FutureExt, StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixStream, unix::OwnedReadHalf},
    sync::{Mutex, mpsc, oneshot},
};

use super::{Load, Rates, pool::Pages};
use crate::Failure;

struct Side {
    link: Link,
    station: Station,
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: Arc<Mutex<OwnedReadHalf>>,
}

struct NoJournal;

impl Journal for NoJournal {
    fn write(&self, _: &Record) {}
}

pub fn run(sends: bool, load: &Load) -> Result<(), Failure> {
    let total = usize::from(load.mib) << 20;
    let link = Link::start(baton_transfer::Ucx::start(Reach::Network)?.allocate(if sends {
        total
    } else {
        2 * total
    })?)?;
    let memory = Arc::new(baton_worker::memory_of(&link));
    baton_service::runtime(1)?.block_on(async {
        let (side, writing) = Side::connect(link)?;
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
            if let (false, Some(transport)) = (sends, side.link.transport()) {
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
    fn connect(link: Link) -> io::Result<(Self, tokio::task::JoinHandle<io::Result<()>>)> {
        let socket = net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.set_nonblocking(true)?;
        let (incoming, mut writer) = UnixStream::from_std(socket)?.into_split();
        let (outgoing, mut frames) = mpsc::channel::<Vec<u8>>(Line::CAPACITY);
        let writing = tokio::spawn(async move {
            while let Some(frame) = frames.recv().await {
                writer
                    .write_all(&[&(frame.len() as u32).to_le_bytes(), &frame[..]].concat())
                    .await?;
            }
            Ok(())
        });
        let identity = Identity::of_this_process("bench".into());
        let station = Station { identity, pools: Vec::new(), journal: Arc::new(NoJournal) };
        Ok((Self { link, station, outgoing, incoming: Arc::new(incoming.into()) }, writing))
    }

    /// Rooms follow each other on one socket.
    fn line(&self) -> Line {
        let next = |socket: Arc<Mutex<OwnedReadHalf>>| async move {
            let frame = read_frame(&socket).await.map_err(|error| error.to_string());
            Some((frame, socket))
        };
        let incoming = Box::new(stream::unfold(self.incoming.clone(), next).boxed());
        Line { outgoing: self.outgoing.clone(), incoming }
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
        let sender = Sender::accept(&self.station, self.line(), &self.link).await?;
        Ok(sender.send(stream::iter(pages.parcels().map(Ok))).await?)
    }

    /// Gives the room's rate in GB/s, from its invitation until its pages may be used.
    async fn receive(&self, pages: &Pages, number: u64) -> Result<f64, Failure> {
        let room = RoomId { incarnation: self.station.identity.incarnation, number };
        let (inlet, landing) = (self.link.inlet("sender", room).await?, pages.clone());
        self.meet().await?;
        self.meet().await?;
        let (began, (answer, answered)) = (Instant::now(), oneshot::channel());
        let receiver = Receiver::invite(&self.station, self.line(), inlet, room, "bench");
        let timed = async { Ok::<_, Failure>((answered.await??, began.elapsed())) };
        let ((arrival, elapsed), ()) =
            tokio::try_join!(timed, receiver.receive(landing, answer).map(Ok))?;
        self.link.note_transport(arrival.transport);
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
