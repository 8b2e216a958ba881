#!/bin/sh
# Usage: arm_python.sh FOLDER HOST_PYTHON REQUIREMENT...
# On Debian, makes FOLDER/bin/python: Debian's arm64 Python under qemu-user, with aarch64 wheels.
set -eu
rm -rf "$1"
mkdir -p "$1/bin"  # Directly inside a virtual environment, Python would use its packages.
folder=$(cd "$1" && pwd) host_python=$2
shift 2

if ! command -v qemu-aarch64 >/dev/null; then
    [ "$(id -u)" = 0 ] || { echo "error: install Debian's qemu-user first" >&2; exit 1; }
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends qemu-user
fi

# apt gets a state of its own, so the system's packages and architectures stay as they are.
mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
touch "$folder/apt/status"
arm_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o APT::Sandbox::User="$(id -un)" -o Dir::State="$folder/apt" -o Dir::Cache="$folder/apt" \
        -o Dir::State::status="$folder/apt/status" "$@"
}
arm_apt update
arm_apt install --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do
    dpkg -x "$package" "$folder/root"
done
[ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"

# With -0, sys.executable is this script, so that Python can start itself again.
cat >"$folder/bin/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$folder/wheels"
exec qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" -0 "$folder/bin/python" "$folder/root/usr/bin/python3" "\$@"
END
chmod +x "$folder/bin/python"

version=$("$folder/bin/python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
"$host_python" -m pip install --quiet --target "$folder/wheels" --only-binary :all: \
    --python-version "$version" --platform manylinux_2_17_aarch64 \
    --platform manylinux2014_aarch64 \
    --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 "$@"
