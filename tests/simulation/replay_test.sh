#!/bin/sh
# A seed must give the same run in every process, whether or not it is traced.
set -eu
fingerprint() { "$@" | grep -o 'fingerprint .*'; }

many=$(fingerprint "$1" --seeds 30)
test "$many" = "$(fingerprint "$1" --seeds 30 --jobs 1)"
test "$many" != "$(fingerprint "$1" --seeds 30 --first 2)"
one=$(fingerprint "$1" --seeds 1 --first 7)
test "$one" = "$(fingerprint "$1" --replay 7)"
