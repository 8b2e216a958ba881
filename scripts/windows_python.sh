#!/bin/sh
# Usage: windows_python.sh FOLDER HOST_PYTHON REQUIREMENT...
# On Debian, makes FOLDER/bin/python: conda-forge's Python for Windows under Wine, with its wheels.
set -eu
rm -rf "$1"
mkdir -p "$1/bin"
folder=$(cd "$1" && pwd) host_python=$2
shift 2

if ! command -v wine >/dev/null; then
    [ "$(id -u)" = 0 ] || { echo "error: install Debian's wine and wine64 first" >&2; exit 1; }
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends wine wine64
fi
command -v micromamba >/dev/null || { echo "error: this needs micromamba on PATH" >&2; exit 1; }
micromamba create --quiet --yes --prefix "$folder/root" --platform win-64 --override-channels \
    --channel conda-forge python=3.12
rm "$folder/root/DLLs/_wmi.pyd"  # It crashes under Wine, and Python does without it.

# Wine's own C runtime lacks functions that NumPy calls, so conda-forge's is preferred.
cat >"$folder/bin/python" <<END
#!/bin/sh
export WINEPREFIX="$folder/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b"
export WINEPATH="$folder/root/Library/bin"
exec wine "$folder/root/python.exe" "\$@"
END
chmod +x "$folder/bin/python"
WINEPREFIX="$folder/wine" WINEDEBUG=-all wine winecfg -v win10

# pip reads markers for the system that it runs on, so it would leave out colorama.
"$host_python" -m pip install --quiet --target "$folder/root/Lib/site-packages" --upgrade \
    --only-binary :all: --python-version 3.12 --platform win_amd64 colorama "$@"
