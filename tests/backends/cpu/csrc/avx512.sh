#!/usr/bin/env bash
# Keeps track of which C++ has passed on AVX-512. A pass is noted under build/. Copy that note
# over avx512.passed and commit it, and a clean clone need not emulate.
#
#   avx512.sh present    succeeds if this CPU has AVX-512
#   avx512.sh due        succeeds if it has not, and the sources are not those that last passed
#   avx512.sh record     notes that these sources have passed
set -euo pipefail
cd "$(dirname "$0")/../../../.."
export LC_ALL=C # for the order of the files
committed=tests/backends/cpu/csrc/avx512.passed
noted=build/avx512.passed

present() { grep -qsw avx512bw /proc/cpuinfo; }

digest() {
  sha256sum {.,tests/backends/cpu/csrc}/CMakeLists.txt jseq/_src/backends/{*.h,cpu/csrc/{,*/}*.{cc,h}} tests/backends/cpu/csrc/*.{cc,h} |
    sha256sum | cut -d ' ' -f 1
}

case ${1-} in
present) present ;;
due) ! present && ! grep -qsx "$(digest)" "$committed" "$noted" ;;
record)
  mkdir -p build && digest >"$noted"
  cmp -s "$noted" "$committed" || echo "AVX-512 has passed. To record that: cp $noted $committed"
  ;;
*) echo "Usage: $0 present|due|record" >&2 && exit 2 ;;
esac
