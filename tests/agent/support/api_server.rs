//! Enough of an API server for one Node, in plain HTTP on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Map, Value, json};

use crate::hosts::Host;

#[derive(Default)]
pub struct State {
    pub labels: Map<String, Value>,
    /// The method of each request so far.
    pub requests: Vec<String>,
    /// The status that every request gets, in place of its answer.
    pub failing: Option<u16>,
    /// Requests are taken and never answered.
    pub is_stalled: bool,
}

pub struct ApiServer(Arc<Mutex<State>>);

impl ApiServer {
    pub const NODE: &str = "gpu-1";

    /// Writes the kubeconfig that [`Host::command`] then passes on.
    pub fn start(host: &Host) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = format!("http://{}", listener.local_addr().unwrap());
        let kubeconfig = json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        });
        host.write("/kubeconfig", kubeconfig.to_string());
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = Arc::clone(&shared);
                thread::spawn(move || while serve(&stream, &state).is_some() {});
            }
        });
        Self(state)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn label(&self, key: &str) -> Option<String> {
        Some(self.state().labels.get(key)?.as_str()?.into())
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let mut words = head.first()?.split([' ', '?']);
    let (method, path) = (words.next()?, words.next()?);

    let mut state = state.lock().unwrap();
    state.requests.push(method.into());
    if state.is_stalled {
        return Some(());
    }
    let is_known = path == format!("/api/v1/nodes/{}", ApiServer::NODE);
    let status = state.failing.unwrap_or(if is_known { 200 } else { 404 });
    if status == 200 && method == "PATCH" {
        let patch: Value = serde_json::from_slice(&body).unwrap();
        state.labels.extend(patch["metadata"]["labels"].as_object().unwrap().clone());
        state.labels.retain(|_, value| !value.is_null());
    }
    let reply = match status {
        200 => json!({"metadata": {"labels": state.labels}}),
        code => json!({"status": "Failure", "code": code, "message": format!("{code} at {path}")}),
    };
    let reply = reply.to_string();
    write!(stream, "HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{reply}", reply.len()).ok()
}
