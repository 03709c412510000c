#!/usr/bin/env bash
# Builds a trimmed FlashAttention 2 from its unpacked source distribution, for checking the adapter.
#
#   scripts/build_flash_attn_2.sh SOURCE TARGET
#
# The full build has 72 kernel files and takes hours of CPU time. This one has four for each dtype: sm_90 only,
# one kernel for every head size up to 128, no ALiBi and no split keys. The kernels and the Python layer are
# unchanged. It is not for timing head sizes below 128, or short queries.
#
# PYTHON has the torch to build against, HEADERS is the include folder of the Python that will load the
# extension, and DTYPES is "bf16" or "bf16 fp16". Objects are kept, so a second run resumes.
set -euo pipefail
source=$(realpath "$1") target=$(realpath -m "$2")
python=${PYTHON:-python3} dtypes=${DTYPES:-bf16}
headers=${HEADERS:-$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')}
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cd "$source/csrc/flash_attn"

sed -i -e 's/const int head_size_rounded = .*/const int head_size_rounded = 128;/' \
    -e 's|/\*num_splits\*/ 0|/*num_splits*/ 1|' \
    -e 's/run_mha_fwd_splitkv_dispatch<.*/TORCH_CHECK(false, "this build has no split keys");/' flash_api.cpp
sed -i -e 's/if (is_sm8x) {/if constexpr (false) {/' \
    -e 's/if (max_smem_per_block >= 144 \* 1024) {/if constexpr (true) {/' src/flash_{fwd,bwd}_launch_template.h
cat > trimmed.h <<'HEADER'
#include "static_switch.h"
#undef HEADDIM_SWITCH
#define HEADDIM_SWITCH(SIZE, ...) [&] { TORCH_CHECK(SIZE <= 128, "this build has head sizes up to 128"); \
    constexpr static int kHeadDim = 128; return __VA_ARGS__(); }()
HEADER
[[ $dtypes == *fp16* ]] || cat >> trimmed.h <<'HEADER'
#undef FP16_SWITCH
#define FP16_SWITCH(IS_FP16, ...) [&] { TORCH_CHECK(!(IS_FP16), "this build has no float16"); \
    using elem_type = cutlass::bfloat16_t; return __VA_ARGS__(); }()
HEADER

common=(-std=c++17 -DFLASHATTENTION_DISABLE_ALIBI -I. -Isrc -I../cutlass/include -I"$site/torch/include")
objects=()
for dtype in $dtypes; do
    for unit in flash_{fwd,bwd}_hdim128_"$dtype"{,_causal}_sm80; do
        objects+=("$unit.o")
        [[ -f $unit.o ]] || nvcc "${common[@]}" -O3 -gencode arch=compute_90,code=sm_90 --use_fast_math \
            --expt-relaxed-constexpr --expt-extended-lambda -Xcompiler -fPIC -c "src/$unit.cu" -o "$unit.o" &
    done
done
g++ "${common[@]}" -O1 -fPIC -c -include trimmed.h -DTORCH_EXTENSION_NAME=flash_attn_2_cuda \
    -I"$site/torch/include/torch/csrc/api/include" -I"$headers" -I"$site/nvidia/cu13/include" \
    -I"${CUDA_HOME:-/usr/local/cuda}"/include{,/cccl} flash_api.cpp
wait
mkdir -p "$target"/flash_attn{,.egg-info}
g++ -shared -s flash_api.o "${objects[@]}" \
    -L"$site/torch/lib" -lc10 -lc10_cuda -ltorch_cpu -ltorch_cuda -ltorch_python \
    -L"$site/nvidia/cu13/lib" -l:libcudart.so.13 -o "$target/flash_attn_2_cuda.so"
cp "$source"/flash_attn/{__init__,flash_attn_interface}.py "$target/flash_attn/"
cp "$source/PKG-INFO" "$target/flash_attn.egg-info/"
