CARGO_TARGET_DIR ?= target
DEMO_HOST := $(CARGO_TARGET_DIR)/demo-host
DIST := $(CARGO_TARGET_DIR)/dist
SYSROOTS := $(CARGO_TARGET_DIR)/sysroot
ARM := aarch64-unknown-linux-gnu

# Where the image and the chart are published, and the repository's page, which has the other files.
REGISTRY ?= localhost
HOMEPAGE ?= https://example.com/gpushare-agent

.PHONY: help demo test test-arm fuzz e2e soak vm build build-arm dist dist-macos release check-tag \
	publish manifests bench lint deps

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile

demo: deps ## Run the agent on a made-up host
	cargo build --locked --bin gpushare-agent --example demo
	@rm -rf "$(DEMO_HOST)"
	@"$(CARGO_TARGET_DIR)/debug/examples/demo" "$(CARGO_TARGET_DIR)/debug/gpushare-agent" "$(DEMO_HOST)"

test: deps ## Run the tests
	@scripts/install-deps strace ip
	cargo test --locked

test-arm: build-arm ## Run the integration tests on the arm64 agent, under qemu-user
	@scripts/install-deps strace ip qemu-aarch64-static
	tests/agent/under-qemu "$(SYSROOTS)/arm64" "$(CARGO_TARGET_DIR)/$(ARM)/release" \
		cargo test --locked --test agent -- $(ONLY)

fuzz: deps ## Try each parser on a million damaged samples
	PROPTEST_CASES=1000000 PROPTEST_RNG_SEED=$$(date +%s) cargo test --locked --lib fuzz

e2e: deps ## Run the tests on a real kubelet and a real systemd; takes KUBERNETES, QUICK and ONLY; needs root and micromamba
	tests/e2e/rig/setup
	tests/e2e/prepare "$(CARGO_TARGET_DIR)" $(if $(QUICK),quick,full)
	cargo test --locked --test e2e -- $(ONLY)

soak: deps ## Disrupt a busy node for MINUTES=15, in builtin and in dra; takes ONLY and SEED; needs what e2e needs
	tests/e2e/rig/setup
	cargo test --locked --test e2e -- --soak $(ONLY)

vm: deps ## Test memory limits on a real kernel, which the first run builds, and a node on cgroup v2; takes ONLY; needs what e2e needs
	tests/e2e/rig/setup
	tests/e2e/rig/setup-vm
	tests/e2e/prepare "$(CARGO_TARGET_DIR)" quick
	cargo test --locked --test e2e -- --vm $(ONLY)

build: deps ## Build gpushare-agent and kubectl-gpushare in target/release
	cargo build --locked --release

build-arm: deps $(SYSROOTS)/arm64 ## Cross-build them for arm64; needs Debian 12, and Rust's target or an ARM_RUSTC that has it
	@scripts/install-deps aarch64-linux-gnu-gcc
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
		PKG_CONFIG_SYSROOT_DIR="$(abspath $(SYSROOTS)/arm64)" \
		PKG_CONFIG_LIBDIR="$(abspath $(SYSROOTS)/arm64)/usr/lib/aarch64-linux-gnu/pkgconfig" \
		$(if $(ARM_RUSTC),RUSTC="$(ARM_RUSTC)") \
		cargo build --locked --release --target $(ARM) $(if $(ARM_RUSTC),--ignore-rust-version)

$(SYSROOTS)/%:
	packaging/sysroot $* "$@"

dist: build ## Build a deb, an rpm, a tarball and the chart in target/dist; takes REGISTRY
	@scripts/install-deps dpkg-deb rpmbuild
	rm -rf "$(DIST)"
	packaging/dist "$(CARGO_TARGET_DIR)/release/gpushare-agent" "$(DIST)"
	packaging/pack-chart "$(REGISTRY)" "$(DIST)"

dist-macos: ## Build kubectl-gpushare for both kinds of Mac in target/macos; needs macOS and both Rust targets
	for machine in x86_64 aarch64; do \
		cargo build --locked --release --no-default-features --target $$machine-apple-darwin && \
		packaging/pack-plugin "$(CARGO_TARGET_DIR)/$$machine-apple-darwin/release/kubectl-gpushare" \
			darwin $$machine "$(CARGO_TARGET_DIR)/macos" || exit; \
	done

release: dist build-arm $(SYSROOTS)/amd64 ## Build and check a whole release in target/dist; needs Debian 12 on x86-64; takes REGISTRY and HOMEPAGE
	@scripts/install-deps buildah skopeo jq syft qemu-aarch64-static rpm2archive
	packaging/dist "$(CARGO_TARGET_DIR)/$(ARM)/release/gpushare-agent" "$(DIST)"
	packaging/pack-chart "$(REGISTRY)" "$(DIST)" "$(HOMEPAGE)"
	packaging/pack-image "$(HOMEPAGE)" "$(DIST)" \
		"$(CARGO_TARGET_DIR)/release/gpushare-agent" "$(SYSROOTS)/amd64" \
		"$(CARGO_TARGET_DIR)/$(ARM)/release/gpushare-agent" "$(SYSROOTS)/arm64"
	packaging/pack-plugin "$(CARGO_TARGET_DIR)/release/kubectl-gpushare" linux x86_64 "$(DIST)"
	packaging/pack-plugin "$(CARGO_TARGET_DIR)/$(ARM)/release/kubectl-gpushare" linux aarch64 "$(DIST)"
	$(if $(wildcard $(CARGO_TARGET_DIR)/macos/*),cp "$(CARGO_TARGET_DIR)"/macos/* "$(DIST)")
	packaging/describe-release "$(HOMEPAGE)" "$(DIST)"
	packaging/check-release "$(DIST)"

check-tag: ## Fail unless TAG names the version in Cargo.toml, and the changelog has that version
	packaging/check-tag "$$TAG"

publish: ## Push the image and the chart of `make release` to the registry that they were built for
	@scripts/install-deps skopeo helm
	packaging/publish "$(DIST)"

manifests: ## Render packaging/manifests from the chart; needs helm
	packaging/render-manifests packaging/manifests

bench: deps ## Measure the release build's speed and memory
	@scripts/install-deps time
	cargo bench --locked --bench speed -- $(ONLY)

lint: deps ## Run rustfmt, clippy, shellcheck, actionlint and cargo-deny
	@scripts/install-deps shellcheck actionlint cargo-deny
	cargo fmt --all --check
	cargo clippy --locked --all-targets --test e2e -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	cargo deny --locked check licenses sources bans
	shellcheck -x $$(grep -rlE '^(#!.*sh|# shellcheck shell=.*)$$' .ci packaging scripts tests)
	actionlint

deps: ## Install the system packages that are missing
	@scripts/install-deps cc pkg-config libudev
