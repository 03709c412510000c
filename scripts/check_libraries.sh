#!/usr/bin/env bash
# Runs `attention-dispatch verify` on our kernels, torch's, and the libraries that scripts/fetch_libraries.sh installed.
#
#   scripts/check_libraries.sh TARGET RESULTS [CHECK ...]
#
# It writes RESULTS/verify-CHECK.json for each check, by default all that are named below. JOBS sets the
# number of worker processes.
set -uo pipefail
target=${1:?pass the folder of the libraries} results=${2:?pass a folder for results}
checks=("${@:3}") status=0
((${#checks[@]})) || checks=(ours sparse torch flex fa2 fa3 fa4 fla linear kernels sage xformers)

verify() { # FOLDERS ARGUMENTS...
    local path=${PYTHONPATH:-} folder
    for folder in $1; do path=$target/$folder${path:+:$path}; done
    PYTHONPATH=$path python3 -m attention_dispatch verify "${@:2}" --jobs "${JOBS:-4}" \
        --json "$results/verify-$check.json" || status=1
}

# A kernel in the layout that `kernels` loads, whose functions are those of an installed module.
local_kernel() { # NAME MODULE
    local folder=$target/$1/build/torch-cuda
    mkdir -p "$folder"
    echo "from $2 import flash_attn_func, flash_attn_varlen_func" > "$folder/__init__.py"
    printf '{"name": "%s", "id": "_local_%s", "version": 1, "license": "BSD-3-Clause", "python-depends": [],
        "backend": {"type": "cuda"}}\n' "$1" "$2" > "$folder/metadata.json"
    echo "$target/$1"
}

for check in "${checks[@]}"; do
    case $check in
    ours) verify "" --providers triton fp8 auto ;;
    sparse) verify "" --providers sparse ;;
    torch) verify "" --providers native native_cudnn native_flash native_efficient ;;
    flex) verify "" --providers flex ;;
    fa3) verify fa3 --providers flash_3 ;;
    fa4) verify fa4 --providers flash_4 ;;
    fla) verify fla --providers fla ;;
    linear) verify fla --providers linear:native linear:fla ;;
    sage) verify sage --providers sage sage_varlen ;;
    xformers)
        LD_LIBRARY_PATH=$target/xformers/nvidia/cuda_runtime/lib:${LD_LIBRARY_PATH:-} verify xformers --providers xformers
        ;;
    # The last two leave out what these builds lack and the released ones have.
    fa2) verify fa2 --providers flash flash_varlen --cases '!*float16' '!dim-160' '!dim-256' '!*narrow-values' ;;
    kernels)
        verify "kernels fa3" --providers "flash_3_hub:kernel_path=$(local_kernel flash-attn3 fa3_fwd_interface)" \
            --cases '!*float16' '!*grad-*' '!window-*' '!unseen-window'
        ;;
    *) echo "there is no check named '$check'; see the list in $0" >&2 && exit 2 ;;
    esac
done
exit $status
