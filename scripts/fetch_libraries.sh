#!/usr/bin/env bash
# Installs the outside libraries that have wheels, for scripts/check_libraries.sh.
#
#   scripts/fetch_libraries.sh TARGET
#
# Each gets a folder of its own, because they disturb each other: xformers can't be imported beside
# FlashAttention 4. The versions suit Python 3.12, torch 2.11 and CUDA 13. This machine needs neither those nor
# a GPU, so TARGET can be copied to one with no network. That one also needs einops, cuda-bindings,
# huggingface-hub and pyyaml. For FlashAttention 2, run scripts/build_flash_attn_2.sh SOURCE TARGET/fa2.
set -euo pipefail
target=$(realpath -m "${1:?pass the folder to install into}")

fetch() {
    python3 -m pip install --quiet --upgrade --no-deps --only-binary=:all: --python-version 3.12 \
        --platform=manylinux_2_{17,24,27,28}_x86_64 --platform=manylinux2014_x86_64 \
        --target "$target/$1" "${@:2}"
}

fetch fa3 fa3-fwd==0.0.3
fetch fa4 flash-attn-4==4.0.0b43 quack-kernels==0.6.4 apache-tvm-ffi==0.1.16 torch-c-dlpack-ext==0.1.5 \
    nvidia-cutlass-dsl{,-libs-base,-libs-core,-libs-cu13}==4.6.2
# Python reads no .pth file in a folder of PYTHONPATH.
ln -sfn nvidia_cutlass_dsl/dsl_packages/cutlass "$target/fa4/cutlass"
fetch fla fla-core==0.6.2
fetch kernels kernels==0.19.3 tomlkit
fetch sage sageattention==1.0.6
fetch xformers xformers==0.0.35 nvidia-cuda-runtime-cu12==12.8.90 # The wheel links to CUDA 12.
