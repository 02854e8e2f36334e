//! An API server with many Nodes, each with an agent whose `/status` is behind a port-forward.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::thread;

use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tungstenite::Message;
use tungstenite::handshake::server::{Request, Response};

use super::api_server::kubeconfig;

const PORT: u16 = 9465;

/// The body of each Node's `/status`. An agent without one never answers.
pub type Agents = BTreeMap<String, Option<String>>;

/// It holds the kubeconfig.
pub struct Fleet(NamedTempFile);

impl Fleet {
    pub fn start(agents: Agents) -> Self {
        let (listener, file) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), NamedTempFile::new().unwrap());
        std::fs::write(&file, kubeconfig(&listener)).unwrap();
        let agents = Arc::new(agents);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let agents = Arc::clone(&agents);
                thread::spawn(move || serve(stream, &agents));
            }
        });
        Self(file)
    }

    pub fn kubectl_gpushare(&self, arguments: &str) -> Command {
        let mut command = Command::new(super::binary(env!("CARGO_BIN_EXE_kubectl-gpushare")));
        command
            .env_clear()
            .arg("--kubeconfig")
            .arg(self.0.path())
            .args(arguments.split_whitespace());
        command
    }
}

fn serve(mut stream: TcpStream, agents: &Agents) -> Option<()> {
    let mut start = [0; 512];
    let length = stream.peek(&mut start).ok()?;
    let path = str::from_utf8(&start[..length]).ok()?.split([' ', '?']).nth(1)?;
    let node = |name: &str| json!({"metadata": {"name": name}});
    let list = |items: Value| json!({"metadata": {}, "items": items});
    let response = match path.split('/').skip(3).collect::<Vec<_>>()[..] {
        ["nodes"] => list(agents.keys().map(|name| node(name)).collect()),
        ["nodes", name] => node(name),
        ["pods"] => list(
            agents
                .keys()
                .flat_map(|node| [pod(node, node, true), pod("impostor", node, false)])
                .collect(),
        ),
        ["namespaces", _, "pods", name, "portforward"] => {
            return forward(stream, agents.get(name)?.as_deref());
        }
        _ => return None,
    };
    BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty)?;
    stream.write_all(http(&response.to_string()).as_bytes()).ok()
}

fn pod(name: &str, node: &str, has_host_pid: bool) -> Value {
    let containers =
        json!([{"name": "agent", "ports": [{"name": "metrics", "containerPort": PORT}]}]);
    let spec = json!({"nodeName": node, "hostPID": has_host_pid, "containers": containers});
    json!({"metadata": {"namespace": "kube-system", "name": name}, "spec": spec})
}

fn http(body: &str) -> String {
    format!("HTTP/1.1 200 -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// Each message begins with its channel: 0 for data, 1 for errors. A channel's first names the port.
#[allow(clippy::result_large_err, reason = "the callback's type is tungstenite's")]
fn forward(stream: TcpStream, status: Option<&str>) -> Option<()> {
    let choose_protocol = |_: &Request, mut response: Response| {
        response
            .headers_mut()
            .insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
        Ok(response)
    };
    stream.set_nodelay(true).ok()?;
    let mut socket = tungstenite::accept_hdr(stream, choose_protocol).ok()?;
    for channel in [0, 1] {
        socket.send(Message::binary([&[channel][..], &PORT.to_le_bytes()].concat())).ok()?;
    }
    socket.read().ok()?;
    if let Some(status) = status {
        socket.send(Message::binary(format!("\0{}", http(status)))).ok()?;
    }
    while socket.read().is_ok() {}
    Some(())
}
