//! `resource.k8s.io/v1`: this node's ResourceSlices, and the claims that its pods hold.

use hyper::Method;
use serde_json::{Value, json};

use super::{Failure, Server};
use crate::model::DOMAIN;

const API: &str = "resource.k8s.io/v1";

impl Server {
    pub async fn slices(&self) -> Result<Vec<Value>, Failure> {
        let selector = format!("spec.driver%3D{DOMAIN},spec.nodeName%3D{}", self.node);
        let list = self.get(&format!("/apis/{API}/resourceslices?fieldSelector={selector}")).await;
        match list.map(|mut list| list.get_mut("items").map(Value::take)) {
            Ok(Some(Value::Array(items))) => Ok(items),
            Ok(_) => Ok(Vec::new()),
            Err(Failure::NotFound(_)) => Err(Failure::Lacks(API)),
            Err(failure) => Err(failure),
        }
    }

    pub async fn create_slice(&self, metadata: Value, spec: Value) -> Result<Value, Failure> {
        let path = format!("/apis/{API}/resourceslices");
        self.call(Method::POST, &path, Some(slice(Some(&metadata), spec))).await
    }

    pub async fn replace_slice(&self, old: &Value, spec: Value) -> Result<Value, Failure> {
        self.call(Method::PUT, &path_of(old), Some(slice(old.get("metadata"), spec))).await
    }

    pub async fn delete_slice(&self, old: &Value) -> Result<(), Failure> {
        match self.call(Method::DELETE, &path_of(old), None).await {
            Ok(_) | Err(Failure::NotFound(_)) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    pub async fn claim(&self, namespace: &str, name: &str) -> Result<Value, Failure> {
        // They come from a peer, and must not lead to another path.
        let is_name = |text: &str| {
            text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        if !is_name(namespace) || !is_name(name) {
            return Err(Failure::NotFound("that is no claim's name".into()));
        }
        self.get(&format!("/apis/{API}/namespaces/{namespace}/resourceclaims/{name}")).await
    }
}

fn slice(metadata: Option<&Value>, spec: Value) -> Value {
    json!({"apiVersion": API, "kind": "ResourceSlice", "metadata": metadata, "spec": spec})
}

fn path_of(slice: &Value) -> String {
    let name = slice.pointer("/metadata/name").and_then(Value::as_str);
    // Without a name, a DELETE would reach the whole collection.
    format!("/apis/{API}/resourceslices/{}", name.filter(|name| !name.is_empty()).unwrap_or("-"))
}
