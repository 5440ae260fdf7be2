#!/usr/bin/env bash
# Tests the kernel's core with GCC, with Clang under three sanitizers, and on NEON under QEMU.
# `run.sh BUILD...` runs only the builds named.
set -euo pipefail
cd "$(dirname "$0")/../.."

# build NAME CMAKE_OPTION...
build() {
  local folder=build/core-$1
  shift
  cmake -S . -B "$folder" -DJSEQ_KERNEL_TESTS=ON --log-level=WARNING "$@" >/dev/null
  MAKEFLAGS=--silent cmake --build "$folder" --parallel 3 >/dev/null
  check=$folder/tests/kernel/check_core
}

sanitized() {
  build "$1" -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only -fsanitize=$2 -fno-sanitize-recover=all"
  # Older sanitizers crash at start where addresses are randomised over many bits.
  local fixed_addresses=(setarch "$(uname -m)" -R)
  "${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=(env)
  "${fixed_addresses[@]}" "$check" random "$3"
}

run_gcc() {
  build gcc -DCMAKE_CXX_COMPILER=g++
  "$check" random 400
  "$check" grids
}

run_clang() {
  build clang -DCMAKE_CXX_COMPILER=clang++
  "$check" random 200
}

run_address() { sanitized address address,undefined 150; }

run_thread() { sanitized thread thread 100; }

run_neon() {
  build neon -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64
  qemu-aarch64 -L /usr/aarch64-linux-gnu "$check" grids
  qemu-aarch64 -L /usr/aarch64-linux-gnu "$check" random 40
}

if [ $# = 0 ]; then set -- gcc clang address thread neon; fi
for name in "$@"; do
  echo "== $name"
  "run_$name"
done
