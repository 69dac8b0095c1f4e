#!/usr/bin/env bash
# Builds the fuzz targets in BUILD/fuzz and runs them: fuzz.sh BUILD [SECONDS [TARGET...]]
#
# With no SECONDS, or 0, each target runs a fixed number of inputs from a fixed seed. With SECONDS, each
# runs for that long, and continues from the corpus of earlier timed runs.
set -euo pipefail
build=$(realpath -m "${1:?usage: fuzz.sh BUILD [SECONDS [TARGET...]]}")/fuzz
seconds=${2:-0}
cd "$(dirname "$0")/.."

declare -A fixed_runs=([run]=3000 [config]=3000 [safetensors]=3000 [record]=500
    [npy]=8000 [idx]=8000 [tokenizer]=4000 [json_lines]=2000 [json]=10000 [log]=2000)
targets=("${@:3}")
((${#targets[@]})) || targets=(run config safetensors record npy idx tokenizer json_lines json log)
for target in "${targets[@]}"; do
    [[ -n ${fixed_runs[$target]:-} ]] && continue
    echo "There is no fuzz target $target; use one of: ${!fixed_runs[*]}" >&2
    exit 2
done

scripts/need-packages.sh clang libclang-rt-dev libomp-dev llvm python3
echo "Building in $build" >&2
cmake -S tests/fuzz -B "$build" -DCMAKE_C_COMPILER=clang -DCMAKE_RULE_MESSAGES=OFF \
    -DCMAKE_TARGET_MESSAGES=OFF >/dev/null
cmake --build "$build" --parallel "${JOBS:-$(nproc)}"
rm -rf "$build/seeds"
python3 tests/fuzz/seeds.py "$build/seeds"

# A RAM disk is much faster here, since every input is written as files and checkpoints are synced.
[[ -w /dev/shm ]] && export TMPDIR=/dev/shm
for target in "${targets[@]}"; do
    if [[ $seconds == 0 ]]; then
        corpus=$build/fixed-corpus length=(-seed=1 "-runs=${fixed_runs[$target]}")
        rm -rf "$corpus"
    else
        corpus=$build/corpus/$target length=("-max_total_time=$seconds")
    fi
    mkdir -p "$corpus"
    log=$build/$target.log
    if ! "$build/fuzz_$target" "${length[@]}" -max_len=4096 -len_control=100 -timeout=60 -malloc_limit_mb=4096 \
        "-dict=$build/seeds/$target.dict" "-artifact_prefix=$build/$target-" \
        "$corpus" "$build/seeds/$target" >"$log" 2>&1; then
        tail -n 60 "$log" >&2
        echo "To reproduce the finding, run $build/fuzz_$target on that input." >&2
        exit 1
    fi
    awk -v name="$target" '/DONE/ {print name ": " substr($1, 2) " inputs reach " $4 " edges"}' "$log"
done
