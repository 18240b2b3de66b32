#!/bin/sh
# Copies the two modules into ~/.claude/claude-notify/ and lets claude_notify.py do the rest.
set -eu
umask 077
here=$(dirname "$0")
target=${CLAUDE_CONFIG_DIR:-$HOME/.claude}/claude-notify

case ${1-} in
-h | --help)
    echo "usage: ./install.sh                                  install or upgrade"
    echo "       ./install.sh --app                            and create a Feishu app from one link"
    echo "       ./install.sh --webhook URL [--secret SECRET]  or use a group's custom bot"
    echo "       ./install.sh --settings                       keep the hooks in settings.json, not in the plugin"
    echo "       ./install.sh --uninstall                      remove the plugin, the hooks and the program"
    echo "For an app that you made (--app-id, --owner) or a second one (--new), see docs/setup.md."
    exit
    ;;
esac

python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' || {
    echo "claude-notify needs Python 3.9 or later, as python3 on PATH." >&2
    exit 1
}

if [ "${1-}" = --uninstall ]; then
    python3 -B "$here/claude_notify.py" uninstall
    rm -rf "$target/claude_notify.py" "$target/callback_server.py" "$target/claude_notify_bot" "$target/__pycache__"
    echo "Your settings and log stay in $target; delete that folder to be rid of them."
    exit
fi

mkdir -p "$target"
for module in claude_notify.py callback_server.py; do
    # By rename, so that a hook that fires meanwhile never reads half a file.
    cmp -s "$here/$module" "$target/$module" || {
        cp "$here/$module" "$target/$module.new"
        mv "$target/$module.new" "$target/$module"
    }
done
rm -rf "$target/claude_notify_bot"
cp -R "$here/claude_notify_bot" "$target"
exec python3 "$target/claude_notify.py" install "$@"
