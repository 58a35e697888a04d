#!/bin/bash
# Installs the build in the given folder, then builds examples/cpp against it and runs that.
set -euxo pipefail
build=$(realpath "$1")
checkout=$(realpath "$(dirname "$0")/../..")
folder=$(mktemp -d -t tiffin-test-XXXXXX)
trap 'jobs -pr | xargs -r kill; wait; rm -rf "$folder"' EXIT
cd "$folder"

# It must lean neither on where it was built, nor on where it was installed.
cmake --install "$build" --prefix "$folder/first"
mv first prefix
if grep -rF -e "$checkout/" -e "$build/" --include='*.cmake' prefix; then exit 1; fi

cp -r "$checkout/examples/cpp" source
cmake -S source -B build -G Ninja -DCMAKE_PREFIX_PATH="$folder/prefix"
grep -F "tiffin_DIR:PATH=$folder/prefix/" build/CMakeCache.txt
cmake --build build
expected="read 1024 floats that sum to 523776"
[ "$(build/round_trip)" = "$expected" ]

mkfifo said
prefix/bin/tiffin serve --ignore-environment --socket socket --memory 16MiB >said &
grep -m 1 ready said
[ "$(build/round_trip socket)" = "$expected" ]
[ "$(prefix/bin/tiffin get --socket socket weights | wc -c)" = 4096 ]
