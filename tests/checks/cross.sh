#!/bin/bash
# Compiles the library and its tools for macOS, as universal binaries, and for Windows on x86-64.
# The first link for Windows makes zig build a C runtime, which takes two minutes, so that waits
# for --link.
# Long: builds the library for macOS and Windows
source "$(dirname "$0")/native.bash"
zig=$(python -c 'import ziglang; print(ziglang.__path__[0])')/zig || skip "needs ziglang"
need clang-19 clang-cl-19 ld64.lld-19 llvm-lipo-19 llvm-libtool-darwin-19

# Clang's driver joins the two processors' code as Apple's does. Zig lends macOS's headers, and its
# list of libSystem's symbols, whose names of processors are newer than this linker.
build_for_macos() (
    local folder=$work/macos libc=$(dirname "$zig")/lib/libc
    mkdir -p "$folder"/{programs,sdk/usr/lib}
    ln -sfn "$libc/include/any-darwin-any" "$folder/sdk/usr/include"
    sed 's/arm64e\.x1/arm64/g' "$libc/darwin/libSystem.tbd" >"$folder/sdk/usr/lib/libSystem.tbd"
    for name in m pthread; do ln -sf libSystem.tbd "$folder/sdk/usr/lib/lib$name.tbd"; done
    ln -sf "$(command -v llvm-lipo-19)" "$folder/programs/lipo"
    PATH=$folder/programs:$PATH
    # Of LLVM's archivers, only this one takes universal objects.
    echo 'set(CMAKE_C_CREATE_STATIC_LIBRARY "llvm-libtool-darwin-19 -static -o <TARGET> <OBJECTS>")' \
        >"$folder/rules.cmake"

    LDFLAGS=-fuse-ld=lld configure "$folder" -DCMAKE_SYSTEM_NAME=Darwin \
        -DCMAKE_OSX_ARCHITECTURES="arm64;x86_64" -DCMAKE_OSX_DEPLOYMENT_TARGET=13.0 \
        -DCMAKE_OSX_SYSROOT="$folder/sdk" -DCMAKE_C_COMPILER=clang-19 \
        -DCMAKE_C_COMPILER_TARGET=arm64-apple-macos13 -DCMAKE_C_FLAGS_RELEASE= \
        -DCMAKE_USER_MAKE_RULES_OVERRIDE_C="$folder/rules.cmake"
    build "$folder" all
    for file in lib/libturboquant.{dylib,a} bin/tq_validate; do
        lipo "$folder/$file" -verify_arch arm64 x86_64
    done
    echo "macOS: the libraries and tools link, for arm64 and x86_64 at once"
)
build_for_macos

windows=(-DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64)

# Clang in MSVC's guise stands in for MSVC.
rm -rf "$work/msvc"
if configure "$work/msvc" "${windows[@]}" -DCMAKE_C_COMPILER=clang-cl-19 \
    -DCMAKE_C_COMPILER_WORKS=ON 2>"$work/msvc.log"; then
    echo "MSVC was not refused"
    exit 1
fi
grep 'needs Clang for MinGW\|pacman' "$work/msvc.log"

# As `pip install .` configures it there, so that the project has to find zig itself.
unset CC
as_pip=("${windows[@]}" -DSKBUILD=2 -DPython_EXECUTABLE="$(command -v python)")
if [[ ${1:-} == --link ]]; then
    configure "$work/windows" "${as_pip[@]}"
    build "$work/windows" all
    ls "$work"/windows/{bin/libturboquant.dll,bin/tq_validate.exe,lib/libturboquant.a}
else
    # Without -c, CMake links to identify the compiler. Nothing runs, so nothing is optimized.
    folder=$work/windows-unlinked
    configure "$folder" "${as_pip[@]}" -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY \
        -DCMAKE_C_FLAGS="-c -O0 -g0 -fno-sanitize=undefined" -DCMAKE_C_FLAGS_RELEASE=
    objects=$(ninja -C "$folder" -t targets all | grep -o '^[^:]*\.obj')
    build "$folder" $objects turboquant_static
    echo "$(wc -w <<<"$objects") files compile for Windows"
fi
