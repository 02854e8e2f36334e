use std::ffi::c_int;
use std::io;
use std::os::unix::net::UnixStream as BlockingStream;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level::pipe;
use tokio::net::UnixStream;

use super::Wake;

pub struct Signals {
    stop: UnixStream,
    hangup: UnixStream,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self { stop: listen(&[SIGTERM, SIGINT])?, hangup: listen(&[SIGHUP])? })
    }

    pub async fn next(&self) -> Wake {
        tokio::select! {
            biased;
            () = arrival(&self.stop) => Wake::Stop,
            () = arrival(&self.hangup) => Wake::Hangup,
        }
    }
}

fn listen(signals: &[c_int]) -> io::Result<UnixStream> {
    let (reader, writer) = BlockingStream::pair()?;
    for &signal in signals {
        pipe::register(signal, writer.try_clone()?)?;
    }
    reader.set_nonblocking(true)?;
    UnixStream::from_std(reader)
}

async fn arrival(stream: &UnixStream) {
    // Readiness can be left over from the last signal; only a byte is a new one.
    while stream.readable().await.is_ok() && stream.try_read(&mut [0; 256]).is_err() {}
}
