#!/usr/bin/env bash
# ablation.sh DATA OUT SEED: what fine-tuning, the prior token and ViPER each add.
# DATA holds cifar10/ and cifar100/. It writes OUT/SEED/VARIANT.csv, in the form of metrics.csv.
set -euo pipefail
data=$(realpath "$1") out=$2/$3
mkdir -p "$out" && cd "$out"

first() { # first N FOLDER: a list of the first N images of each class
    for class in "$2"/*/; do
        images=("$class"*)
        printf "%s,$(basename "$class")\n" "${images[@]:0:$1}"
    done
}
first 200 "$data/cifar10/train" >train.csv
first 100 "$data/cifar10/test" >test.csv
first 10 "$data/cifar100/test" >near.csv
pipeline init . --train train.csv --test test.csv --ood cifar100=near.csv \
    --set image_size=112 --set "seed=$3"
pipeline pack
pipeline precompute-priors

variant() {
    pipeline train "${@:2}"
    pipeline score "${@:2}"
    cp results/metrics.csv "$1.csv"
    cp results/metrics.json "$1.json"
}
variant plain --set train.viper_weight=0 --set train.prior_token=false
variant token --set train.viper_weight=0
variant viper
