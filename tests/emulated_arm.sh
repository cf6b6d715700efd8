#!/usr/bin/env bash
# Makes FOLDER/python: Debian's arm64 Python with edgenet's dependencies, on an emulated Cortex-A57, a Jetson Nano's CPU.
# It needs Debian or Ubuntu's apt and a Python with pip, and no root: tests/emulated_arm.sh FOLDER PYTHON
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
folder=$(cd "$1" && pwd) root=$folder/root pip=("$2" -m pip --quiet --disable-pip-version-check)

mkdir -p "$folder"/apt/{lists,archives}/partial "$root/proc"
touch "$folder/apt/status"
apt=(apt-get -qq -y --no-install-recommends -o APT::Architecture=arm64 -o APT::Architectures::=arm64
    -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt"
    -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1 -o APT::Update::Post-Invoke::= -o Dir::Etc::Parts=/dev/null)
"${apt[@]}" update
"${apt[@]}" install --download-only python3 libstdc++6 >/dev/null
(cd "$folder/apt/archives" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download qemu-user-static)
for package in "$folder"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

# ONNX Runtime crashes as it loads unless this describes an ARM processor.
for core in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nFeatures\t: fp asimd evtstrm aes pmull sha1 sha2 crc32\n' "$core"
    printf 'CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x1\nCPU part\t: 0xd07\nCPU revision\t: 1\n\n'
done >"$root/proc/cpuinfo"

# The pip that comes with Python 3.10 goes back through hundreds of releases over amqtt's pin of websockets.
"${pip[@]}" install "pip>=25"
version=$(readlink "$root/usr/bin/python3" | tr -dc 0-9.)
"${pip[@]}" install --no-compile --target "$folder/site" --python-version "$version" --only-binary :all: \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$project" pytest pytest-timeout hypothesis onnx av
rm -r "$folder/site/edgenet"

# With its own name as the interpreter's, so that the processes that it starts are emulated too.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$project:$folder/site"
exec "$root/usr/bin/qemu-aarch64-static" -cpu cortex-a57 -L "$root" -0 "$folder/python" "$root/usr/bin/python$version" "\$@"
END
chmod +x "$folder/python"
