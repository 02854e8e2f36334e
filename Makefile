CARGO_TARGET_DIR ?= target
DEMO_HOST := $(CARGO_TARGET_DIR)/demo-host

.PHONY: help demo test build bench lint deps

help: ## List the targets
	@sed -n 's/^\([a-z0-9]*\):.*## /\1\t/p' Makefile

demo: deps ## Run the agent on a made-up host
	cargo build --locked --bin gpushare-agent --example demo
	@rm -rf "$(DEMO_HOST)"
	@"$(CARGO_TARGET_DIR)/debug/examples/demo" "$(CARGO_TARGET_DIR)/debug/gpushare-agent" "$(DEMO_HOST)"

test: deps ## Run the tests
	cargo test --locked

build: deps ## Build target/release/gpushare-agent
	cargo build --locked --release

bench: deps ## Measure the release build's speed
	cargo bench --locked --bench speed

lint: deps ## Run rustfmt, clippy and shellcheck
	@scripts/install-deps shellcheck
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck .ci/run scripts/*

deps: ## Install the system packages that are missing
	@scripts/install-deps cc pkg-config libudev
