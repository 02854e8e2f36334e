//! Generates the gRPC code, with protox so that no protoc is needed.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    generate("agent", &["pod_resources.proto"], false)?;
    // The tests play the kubelet and a plugin, and so need the servers too.
    generate("tests", &["pod_resources.proto", "device_plugin.proto"], true)
}

fn generate(folder: &str, files: &[&str], servers: bool) -> Result<(), Box<dyn Error>> {
    let folder = Path::new(&env::var("OUT_DIR")?).join(folder);
    fs::create_dir_all(&folder)?;
    let builder = tonic_prost_build::configure().build_transport(false).build_server(servers);
    Ok(builder.out_dir(folder).compile_fds(protox::compile(files, ["proto"])?)?)
}
