#!/usr/bin/env bash
# A compiler for setup.py, whose module runs the AVX-512 kernels on a processor with only AVX2.
here=$(dirname "$0")
case "$*" in
  *-mavx512f*) set -- "$@" -mno-avx512f -mavx2 -mf16c -Wno-psabi -include "$here/avx512_on_avx2.h" ;;
  *cpu/run.cpp*) set -- "$@" -I"$here" -include "$here/processors.h" ;;
esac
exec g++ "$@"
