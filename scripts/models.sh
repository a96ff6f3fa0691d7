#!/usr/bin/env bash
# Downloads the pretrained models that tests and examples use from Hugging Face, once, and links LINK to their folder.
# Usage: models.sh LINK
set -euo pipefail

root=$(readlink -f "$(dirname "$(readlink -f "$0")")/..")
source "$root/scripts/tools.sh"

download() {
  local hf
  hf=$(python_venv)/bin/hf || return
  say "downloading pretrained models"
  "$hf" download --quiet --local-dir "$1/all-MiniLM-L6-v2" Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json &&
    "$hf" download --quiet --local-dir "$1/piper-voices" rhasspy/piper-voices \
      en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
}

folder=$(cached "models-$(declare -f download | cksum | cut -d' ' -f1)" download) || die "cannot download the models"
mkdir -p "$(dirname "$1")"
ln -sfn "$folder" "$1"
