#!/bin/bash
# Like upstream's, it must be run from the top of the workspace.
set -eu
stage=$(mktemp -d) version=$(<VERSION)
info=$stage/tensorflow-$version.dist-info
mkdir "$stage/tensorflow" "$info"
cp -RL tensorflow/{__init__.py,python} bazel-bin/tensorflow/libtensorflow_framework.so.2 "$stage/tensorflow"
echo "$version" > "$stage/tensorflow/VERSION"
printf 'Metadata-Version: 2.1\nName: tensorflow\nVersion: %s\n' "$version" > "$info/METADATA"
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n' > "$info/WHEEL"
touch "$info/RECORD"
find "$stage" -exec touch -d 2000-01-01 {} +
cd "$stage" && python -m zipfile -c "$1/tensorflow-$version-py3-none-any.whl" *
