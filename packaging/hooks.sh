#!/bin/sh
# What the deb and the rpm do at install and removal. `dist` appends the call.
set -e

units='gpushare-agent.service gpushare-agent-once.service'

has_systemd() {
    [ -d /run/systemd/system ]
}

reload_systemd() {
    ! has_systemd || systemctl daemon-reload
}

# Starts nothing. An agent that runs is restarted, which changes no share.
after_install() {
    reload_systemd
    ! has_systemd || systemctl try-restart gpushare-agent.service ||
        echo 'gpushare-agent did not start again: see journalctl -u gpushare-agent' >&2
}

# Asks first, so that a refusal leaves the agent running and every share in place.
# shellcheck disable=SC2086 # a word for each unit
before_removal() {
    if ! plan=$(gpushare-agent clean --dry-run); then
        echo "$plan" | sed -n '/^error\[/,/^$/p' >&2
        may_leave_traces || exit 1
    fi
    ! has_systemd || systemctl stop $units
    ! command -v systemctl >/dev/null || systemctl --quiet disable $units
    gpushare-agent clean || may_leave_traces
}

may_leave_traces() {
    case ${GPUSHARE_FORCE-} in 1 | true | yes | on) return ;; esac
    echo 'gpushare-agent stays installed, since it cannot undo its work yet.' >&2
    echo 'To remove it at any cost, repeat the command with GPUSHARE_FORCE=1.' >&2
    return 1
}
