#!/bin/sh
# Usage: make_venv.sh VERSION FOLDER. A Python that is not on PATH comes from conda-forge.
set -eu
version=$1 folder=$2

if "python$version" -V >/dev/null 2>&1; then
    "python$version" -m venv --clear "$folder"
elif command -v micromamba >/dev/null; then
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$PWD/$folder" --channel conda-forge "python=$version" pip
else
    echo "error: this needs python$version on PATH, or micromamba to install it" >&2
    exit 1
fi
