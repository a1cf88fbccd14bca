#!/bin/bash
# Cross-builds for 64-bit Arm, and runs each NEON back end under qemu on the plainest CPU that has it.
# Long: builds the library for Arm, and emulates three processors
source "$(dirname "$0")/native.bash"
need aarch64-linux-gnu-gcc qemu-aarch64 qemu-x86_64

configure "$work" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc
build "$work" tq_kernels tq_test tq_validate
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu

for pair in cortex-a72:neon neoverse-n1:neon-dotprod max:neon-i8mm; do
    export QEMU_CPU=${pair%:*}
    backend=${pair#*:}
    best=$(qemu-aarch64 "$work/bin/tq_validate" --only merge | grep ' on CPU' | tail -n 1)
    [[ $best == "$backend on CPU" ]] || { echo "$QEMU_CPU should get $backend, not $best"; exit 1; }
    qemu-aarch64 "$work/bin/tq_validate" --backend "$backend" --quick
    qemu-aarch64 "$work/bin/tq_kernels" --backend "$backend"
    # qemu cannot start a thread in the child of a process that had some.
    qemu-aarch64 "$work/bin/tq_test" --backend "$backend" --except survives_fork
done

# NEON's vectors are half as wide as AVX2's, so twice the instructions is the same work. Plain NEON
# has no dot product of bytes, which doubles them again and more.
avx2=$(tools/instructions/count "$TQ_BUILD" avx2)
echo "$avx2"
for pair in neon:5 neon-dotprod:2 neon-i8mm:2; do
    tools/instructions/count "$work" "${pair%:*}" | awk -v avx2="$avx2" -v factor="${pair#*:}" '
        {print; split(avx2, reference)
         for (i = 3; i <= NF; i += 2) if ($i <= 0 || $i > factor * reference[i]) exit 1}'
done
