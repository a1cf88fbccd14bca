#!/bin/bash
# An engine outside the tree links the library in every way that docs/c.md offers.
source "$(dirname "$0")/common.bash"
need cc c++ clang-19 pkg-config
source_dir=$PWD
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

strict=(-pedantic-errors -Wall -Wextra -Werror -fsyntax-only)
cc -std=c99 "${strict[@]}" -x c c/include/turboquant.h
c++ -std=c++11 "${strict[@]}" -x c++ c/include/turboquant.h
(($(wc -l <tools/examples/decode_loop.c) < 100)) # an example is read at one sitting

# A wheel's prefix moves after it is installed.
cmake --install "$TQ_BUILD" --prefix "$outside/staged" >/dev/null
prefix=$outside/prefix
mv "$outside/staged" "$prefix"
"$prefix/bin/tq_validate" --backend scalar --only merge
export PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name turboquant.pc)")
libdir=$(pkg-config --variable=libdir turboquant)

python tests/linking/describe_abi.py "$libdir/libturboquant.so" | diff -u tests/linking/abi.txt -
readelf -d "$libdir/libturboquant.so" | grep 'SONAME.*libturboquant\.so\.2\]'
if nm -g --defined-only --format=just-symbols "$libdir/libturboquant.a" | grep -v '^tq_\|:$\|^$'; then
    echo "The static library defines the names above, which may clash with an engine's."
    exit 1
fi

cp tests/linking/CMakeLists.txt tools/examples/decode_loop.c "$outside"
cd "$outside"
cc decode_loop.c $(pkg-config --cflags --libs turboquant) -pthread -Wl,-rpath,"$libdir" -o shared
cc -static decode_loop.c $(pkg-config --static --cflags --libs turboquant) -o static 2>static.log ||
    { cat static.log; exit 1; } # glibc warns of dlopen in a static program
cmake -B installed -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build installed >/dev/null
# With no optimization to keep this quick, and with a flag that the library has to overrule.
cmake -B embedded -DTURBOQUANT_SOURCE="$source_dir" -DCMAKE_C_FLAGS=-ffast-math \
    -DTQ_CUDA=OFF -DTQ_HIP=OFF >/dev/null
cmake --build embedded >/dev/null
for program in shared static {installed,embedded}/with_turboquant{,_static}; do
    "./$program" | grep '^8208 tokens in'
done

# The C blocks of the guide are one program, and its last block is what that prints.
block() { awk -v fence="\`\`\`$1" '$0 == "```" {inside = 0} inside; $0 == fence {inside = 1}' "$source_dir/docs/c.md"; }
block c >guide.c
cc -std=c11 -Wall -Wextra -Werror guide.c $(pkg-config --cflags --libs turboquant) -lm \
    -Wl,-rpath,"$libdir" -o guide
./guide | diff <(block text) -
for name in $(nm -D --defined-only --format=just-symbols "$libdir/libturboquant.so"); do
    grep -qw "$name" "$source_dir/docs/c.md" || { echo "docs/c.md does not mention $name"; exit 1; }
done
