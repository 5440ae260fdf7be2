#!/usr/bin/env bash
# Tests the kernel's core with GCC, with Clang under three sanitizers, and on NEON under QEMU.
# `run.sh BUILD...` runs only the builds named. Two more run only when named, and test AVX-512 alone:
# `avx512` on this CPU, and `bochs` on an emulated PC.
# check_core takes a number of random cases and a stride through the grids, which GCC runs whole.
set -euo pipefail
cd "$(dirname "$0")/../../../.."

# build NAME CMAKE_OPTION...
build() {
  local folder=build/core-$1
  shift
  cmake -S . -B "$folder" -DJSEQ_KERNEL_TESTS=ON --log-level=WARNING "$@" >/dev/null
  MAKEFLAGS=--silent cmake --build "$folder" --parallel 3 >/dev/null
  check=$folder/tests/backends/cpu/csrc/check_core
}

# sanitized NAME SANITIZERS RANDOM_CASES CMAKE_OPTION...
sanitized() {
  build "$1" -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only -DJSEQ_SANITIZED -fsanitize=$2 -fno-sanitize-recover=all" \
    "${@:4}"
  # Older sanitizers crash at start where addresses are randomised over many bits.
  local fixed_addresses=(setarch "$(uname -m)" -R)
  "${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=(env)
  "${fixed_addresses[@]}" "$check" "$3" 0
}

# Static, so that Bochs can run it too.
build_gcc() { build gcc -DCMAKE_CXX_COMPILER=g++ -DCMAKE_EXE_LINKER_FLAGS=-static; }

run_gcc() {
  build_gcc
  "$check" 400 1
}

run_bochs() {
  build_gcc
  bash tests/backends/cpu/csrc/emulate.sh "$check" 25 19 avx512
}

run_avx512() {
  build_gcc
  "$check" 400 1 avx512
}

run_clang() {
  build clang -DCMAKE_CXX_COMPILER=clang++
  "$check" 200 0
}

run_address() { sanitized address address,undefined 150 -DJSEQ_TEST_WIDEST=ON; }

run_thread() { sanitized thread thread 100; }

run_neon() {
  build neon -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_SYSTEM_NAME=Linux \
    -DCMAKE_SYSTEM_PROCESSOR=aarch64
  qemu-aarch64 -L /usr/aarch64-linux-gnu "$check" 40 7
}

if [ $# = 1 ]; then
  "run_$1" 2>&1 | sed "s/^/$1: /"
else
  if [ $# = 0 ]; then set -- gcc address neon thread clang; fi
  printf '%s\n' "$@" | xargs -n 1 -P 2 bash tests/backends/cpu/csrc/run.sh
fi
