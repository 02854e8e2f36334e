//! Connecting to a Unix socket of the host's, without ever blocking.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::SystemTime;

use nix::fcntl::OFlag;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, getsockopt};

use crate::host::Host;

pub struct Connection {
    pub stream: UnixStream,
    /// The process that listens, or 0 if it is outside our PID namespace.
    pub peer: i32,
    pub made: SystemTime,
}

pub fn connect(host: &Host, path: &Path) -> io::Result<Connection> {
    let mut options = File::options();
    options.read(true).custom_flags(OFlag::O_PATH.bits());
    let file = options.open(host.locate(path).map_err(io::Error::other)?)?;
    // Through a descriptor, because under a long root the path would not fit a socket address.
    let address = UnixAddr::new(format!("/proc/self/fd/{}", file.as_raw_fd()).as_str())?;
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(stream.as_raw_fd(), &address)?;
    let peer = getsockopt(&stream, PeerCredentials)?.pid();
    Ok(Connection { stream: stream.into(), peer, made: file.metadata()?.modified()? })
}
