//! Enough of an API server for one Node, in plain HTTP on loopback.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use serde_json::{Map, Value, json};

use crate::hosts::Host;

#[derive(Default)]
pub struct State {
    pub labels: Map<String, Value>,
    pub annotations: Map<String, Value>,
    pub taints: Vec<Value>,
    pub events: Vec<Value>,
    /// How many watches of the Node are open.
    pub watches: usize,
    /// The ResourceSlices, by name.
    pub slices: Map<String, Value>,
    /// The ResourceClaims, by name.
    pub claims: Map<String, Value>,
    /// The method of each request so far.
    pub requests: Vec<String>,
    /// If set, every request fails with this HTTP status.
    pub failing: Option<u16>,
    /// If set, requests are accepted but get no response.
    pub is_stalled: bool,
    /// How long each request takes.
    pub latency: Duration,
    /// The minor version that `/version` reports. If unset, that path is not found.
    pub minor_version: Option<&'static str>,
    /// If set, the server acts as if the feature gate DRAConsumableCapacity were off.
    pub lacks_consumable_capacity: bool,
}

pub struct ApiServer(Arc<Mutex<State>>);

impl ApiServer {
    pub const NODE: &str = "gpu-1";

    /// Starts the server, and writes the kubeconfig that [`Host::command`] passes to the agent.
    pub fn start(host: &Host) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        host.write("/kubeconfig", kubeconfig(&listener));
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A response is written in pieces, of which none may wait for an acknowledgement.
                stream.set_nodelay(true).ok();
                let state = Arc::clone(&shared);
                thread::spawn(move || while serve(&stream, &state).is_some() {});
            }
        });
        Self(state)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Adds the claim `team/<name>` with one allocated device. `result` has any further fields of
    /// the allocation result.
    pub fn allocate(&self, name: &str, device: &str, mut result: Value) {
        let pool = format!("{}/{device}", Self::NODE);
        for (key, value) in
            [("request", "gpu"), ("driver", "gpushare.io"), ("pool", &pool), ("device", device)]
        {
            result[key] = value.into();
        }
        let metadata = json!({"namespace": "team", "name": name, "uid": format!("uid-{name}")});
        let status = json!({"allocation": {"devices": {"results": [result]}}});
        self.state().claims.insert(name.into(), json!({"metadata": metadata, "status": status}));
    }

    pub fn set_label(&self, key: &str, value: &str) {
        self.state().labels.insert(key.into(), value.into());
    }

    pub fn cordon(&self, gpus: &str) {
        self.state().annotations.insert("gpushare.io/cordon".into(), gpus.into());
    }

    pub fn label(&self, key: &str) -> Option<String> {
        Some(self.state().labels.get(key)?.as_str()?.into())
    }
}

pub fn kubeconfig(listener: &TcpListener) -> String {
    let server = format!("http://{}", listener.local_addr().unwrap());
    let kubeconfig = json!({
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": server}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
    });
    kubeconfig.to_string()
}

fn serve(mut stream: &TcpStream, shared: &Mutex<State>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let mut words = head.first()?.split([' ', '?']);
    let (method, path) = (words.next()?, words.next()?);

    let latency = shared.lock().unwrap().latency;
    thread::sleep(latency);
    let mut state = shared.lock().unwrap();
    state.requests.push(method.into());
    if state.is_stalled {
        return Some(());
    }
    if head.first()?.contains("watch=true") && state.failing.is_none() {
        state.watches += 1;
        drop(state);
        watch(stream, shared);
        shared.lock().unwrap().watches -= 1;
        return None;
    }
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let is_dry_run = head.first()?.contains("dryRun=All");
    let (status, response) = match state
        .failing
        .map_or_else(|| state.respond(method, path, body, is_dry_run).ok_or(404), Err)
    {
        Ok(response) => (200, response),
        Err(code) => (
            code,
            json!({"status": "Failure", "code": code, "message": format!("{code} at {path}")}),
        ),
    };
    let response = response.to_string();
    write!(stream, "HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{response}", response.len())
        .ok()
}

/// Sends each change of the Node, until the client hangs up or the server begins to fail.
fn watch(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    write!(stream, "HTTP/1.1 200 -\r\nconnection: close\r\n\r\n").ok()?;
    stream.set_read_timeout(Some(Duration::from_millis(10))).ok()?;
    let mut sent = Value::Null;
    while stream.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        let node = Some(state.lock().unwrap()).filter(|state| state.failing.is_none())?.node();
        if std::mem::replace(&mut sent, node) != sent {
            writeln!(stream, "{}", json!({"type": "MODIFIED", "object": sent})).ok()?;
        }
    }
    None
}

impl State {
    fn node(&self) -> Value {
        let metadata = json!({"name": ApiServer::NODE, "uid": "node-uid", "labels": self.labels, "annotations": self.annotations});
        json!({"metadata": metadata, "spec": {"taints": self.taints}})
    }

    fn respond(
        &mut self,
        method: &str,
        path: &str,
        mut body: Value,
        is_dry_run: bool,
    ) -> Option<Value> {
        let steps: Vec<_> =
            path.trim_start_matches("/apis/resource.k8s.io/v1").split('/').skip(1).collect();
        match (method, steps.as_slice()) {
            (_, ["api", "v1", "nodes", ApiServer::NODE]) => {
                self.labels
                    .extend(body["metadata"]["labels"].as_object().cloned().unwrap_or_default());
                self.labels.retain(|_, value| !value.is_null());
                if let Some(taints) = body["spec"]["taints"].as_array() {
                    self.taints.clone_from(taints);
                }
                Some(self.node())
            }
            ("POST", ["api", "v1", "namespaces", _, "events"]) => {
                self.events.push(body.clone());
                Some(body)
            }
            ("GET", ["resourceslices"]) => {
                Some(json!({"metadata": {}, "items": Vec::from_iter(self.slices.values())}))
            }
            ("POST" | "PUT", ["resourceslices", ..]) => {
                let devices = body["spec"]["devices"].as_array_mut()?;
                for device in devices.iter_mut().filter(|_| self.lacks_consumable_capacity) {
                    device.as_object_mut()?.remove("allowMultipleAllocations");
                }
                if !is_dry_run {
                    self.slices.insert(body["metadata"]["name"].as_str()?.into(), body.clone());
                }
                Some(body)
            }
            ("GET", ["version"]) => Some(json!({"major": "1", "minor": self.minor_version?})),
            ("DELETE", ["resourceslices", name]) => self.slices.remove(*name),
            ("GET", ["namespaces", "team", "resourceclaims", name]) => {
                self.claims.get(*name).cloned()
            }
            _ => None,
        }
    }
}
