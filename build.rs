//! Generates the gRPC code, with protox so that no protoc is needed. The tests use it too, to
//! play the kubelet. Also hands a release build its linker script.

use std::env;
use std::error::Error;

const FILES: [&str; 4] =
    ["device_plugin.proto", "dra.proto", "plugin_registration.proto", "pod_resources.proto"];
/// See `docs/speed.md`.
const HOT_CODE: &str = "packaging/hot-code.ld";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::rerun-if-changed={HOT_CODE}");
    if env::var("PROFILE")? == "release" && has_usual_linker() {
        println!("cargo::rustc-link-arg-bins=-T{}/{HOT_CODE}", env::var("CARGO_MANIFEST_DIR")?);
    }
    let builder = tonic_prost_build::configure().build_transport(false).btree_map(".");
    Ok(builder.compile_fds(protox::compile(FILES, ["proto"])?)?)
}

/// GNU ld and lld can read the script, but gold and mold cannot.
fn has_usual_linker() -> bool {
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default();
    env::var_os("RUSTC_LINKER").is_none()
        && !["linker=", "-fuse-ld", "--ld-path"].iter().any(|flag| flags.contains(flag))
}
