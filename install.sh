#!/bin/sh
# Installs or upgrades claude-notify. ./install.sh --help lists the options.
python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' || {
    echo "claude-notify needs Python 3.9 or later, as python3 on PATH." >&2
    exit 1
}
exec python3 -B "$(dirname "$0")/install.py" "$@"
